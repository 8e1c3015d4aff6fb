"""The real model that tests and benchmarks use. Run this module to download it."""

from benchmarks.server import DEFAULT_MODEL as REAL_MODEL
from kvbaton.checkpoint.files import Checkpoint

if __name__ == "__main__":
    Checkpoint.find(REAL_MODEL).weight_files()
