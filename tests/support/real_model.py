"""The real model that tests and benchmarks use. Run this module to download it."""

from benchmarks.server import DEFAULT_MODEL as REAL_MODEL
from kvbaton.checkpoint.files import Checkpoint

# The recorded fingerprint is of this commit, so the tests must not follow the hub's main branch.
REAL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def download():
    checkpoint = Checkpoint.find(REAL_MODEL, REAL_REVISION)
    checkpoint.weight_files()
    # Tests open the model by name with no network, and the hub client then takes the commit from
    # this file. A download by commit does not write it; the next look-up online updates it.
    main_ref = checkpoint.folder.parents[1] / "refs" / "main"
    main_ref.parent.mkdir(exist_ok=True)
    main_ref.write_text(REAL_REVISION)


if __name__ == "__main__":
    download()
