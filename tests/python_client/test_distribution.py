"""kvbaton-client as a user installs it."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

from tests.python_client.scripted import Answer, Scripted

SOURCE = Path(__file__).parents[2] / "clients/python"
PROGRAM = """
import importlib.util, sys
sys.path.insert(0, sys.argv[1])
assert not any(map(importlib.util.find_spec, ["torch", "kvbaton", "numpy"]))
from kvbaton_client import ResumingClient
with ResumingClient().stream("POST", sys.argv[2], json={"stream": True}) as reply:
    print(reply.read().decode(), end="")
"""


def link_requirements(distribution, folder):
    """Does what pip would, with the copies that are installed here. Returns all their names."""
    names = set()
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = importlib.metadata.distribution(requirement.name)
            assert needed.version in requirement.specifier
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(needed.locate_file(top))
            names |= {requirement.name} | link_requirements(needed, folder)
    return names


def test_it_installs_and_resumes_with_neither_torch_nor_kvbaton(tmp_path):
    source, site = shutil.copytree(SOURCE, tmp_path / "source"), tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, f"--target={site}", source]
    subprocess.run(install, check=True)
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert installed.name == "kvbaton-client"
    assert (site / "kvbaton_client/py.typed").exists()
    assert len(link_requirements(installed, site)) < 12

    events = [b"id: 1\ndata: {}\n\n", b"id: 2\ndata: [DONE]\n\n"]
    with Scripted() as server:
        server.script += [Answer(events[:1], "break"), Answer(events[1:])]
        bare = [sys.executable, "-I", "-S", "-c", PROGRAM, site, f"{server.url}/completions"]
        assert subprocess.check_output(bare) == b"".join(events)
