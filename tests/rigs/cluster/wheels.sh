#!/bin/bash
# wheels.sh PROJECT FOLDER: downloads all that the image's build installs, since it has no network.
set -euo pipefail
requirements=$(python -c '
import sys, tomllib
project = tomllib.load(sys.stdin.buffer)
print(*project["project"]["dependencies"], *project["build-system"]["requires"], sep="\n")
print(*project["project"]["optional-dependencies"]["ray"], sep="\n")
' <"$1/pyproject.toml")
# Resolving takes most of a minute even when every wheel is there.
wanted=$({ echo "$requirements"; cat "$1/constraints.txt" "$0"; python --version; } | sha256sum)
[ "$(cat "$2/.complete" 2>/dev/null)" != "$wanted" ] || exit 0
pip download --quiet --dest "$2" --constraint "$1/constraints.txt" \
  --requirement <(echo "$requirements") cmake ninja
echo "$wanted" >"$2/.complete"
