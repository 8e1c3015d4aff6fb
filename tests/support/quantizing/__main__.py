"""Writes a 16-bit model in one publisher's quantised layout, for the benchmarks."""

import argparse

from kvbaton.checkpoint.files import Checkpoint
from tests.support.quantizing import LAYOUTS, quantize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("layout", choices=LAYOUTS)
parser.add_argument("folder")
given = parser.parse_args()
source = Checkpoint.find(given.model)
source.weight_files()  # downloads them
quantize(source.folder, given.folder, given.layout)
