"""Writes FOLDER/SHAPE, a checkpoint with random weights. The GPU draws them, which is quick."""

import argparse
from pathlib import Path

from benchmarks.random_models import SHAPES, checkpoint

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    checkpoint(arguments.shape, arguments.folder)
