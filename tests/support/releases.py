"""Earlier releases, built from git's history. Run this module to install them.

Each gets a virtual environment inside the running one, and borrows its third-party packages.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

# By name. After a release, add its commit here.
RELEASES = {"0.1.0": "94164f427d856579dcf7400385fc937915cc47b7"}

REPOSITORY = Path(__file__).parents[2]


def environment_of(release):
    return Path(sys.prefix) / "releases" / RELEASES[release]


def python_of(release):
    """The command that starts its Python. `-I` keeps the working folder off the path."""
    return [str(environment_of(release) / "bin" / "python"), "-I"]


def programs_of(release):
    """Arguments for `Pods`. The worker is the one with which the release's own tests slow steps."""
    python, worker = python_of(release), environment_of(release) / "faulty_worker.py"
    return {"router_program": [*python, "-m", "kvbaton_cli"], "worker_program": [*python, worker]}


def is_installed(release):
    return (environment_of(release) / ".installed").exists()


def is_in_history(release):
    """It is not in a shallow clone, or in an archive of the source."""
    command = ["git", "cat-file", "-e", f"{RELEASES[release]}^{{commit}}"]
    if not shutil.which("git"):
        return False
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True).returncode == 0


def export(release, folder, *paths):
    """Writes its files into `folder`. Python's tarfile has no safe filter before 3.11.4."""
    command = ["git", "archive", RELEASES[release], *paths]
    archive = subprocess.check_output(command, cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", folder], input=archive, check=True)


def install(release):
    """Compiles its extension. pip fetches the build tools, so this needs the package index."""
    folder = environment_of(release)
    venv.create(folder, clear=True, symlinks=True)
    with tempfile.TemporaryDirectory() as source:
        export(release, source)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        subprocess.run([*pip, "install", "--quiet", "--no-deps", source], check=True)
        shutil.copy(Path(source, "tests/support/faulty_worker.py"), folder)
    # Python does not follow the .pth files in a folder that a .pth file adds, so the editable
    # install of today's source stays out of reach.
    (packages,) = folder.glob("lib/python3*/site-packages")
    ours = Path(importlib.util.find_spec("torch").origin).parents[1]
    (packages / "borrowed.pth").write_text(f"{ours}\n")
    (folder / ".installed").touch()


if __name__ == "__main__":
    for name in RELEASES:
        if is_installed(name):
            continue
        if is_in_history(name):
            print(f"Building kvbaton {name}, to test upgrades from it", flush=True)
            install(name)
        else:
            print(f"git's history lacks kvbaton {name}, so upgrades from it cannot be tested")
