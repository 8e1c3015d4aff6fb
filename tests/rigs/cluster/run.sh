#!/bin/bash
# run.sh COMMAND...: builds the image, boots the cluster, runs the command on its node, and ends it.
# `python` and `pip` on PATH must be the project's. Needs root on Debian 12 with cgroup v1.
# WITHOUT_RELEASED_IMAGES=1 saves their build, for a command that upgrades from none.
set -euo pipefail; . "$(dirname "$0")/env.sh"
"$HERE/prepare.sh"
[ -n "${WITHOUT_RELEASED_IMAGES:-}" ] || "$HERE/released-images.sh"
[ ! -e "$STATE" ] || die "$STATE exists: another run is on, or else run down.sh"
trap '"$HERE/down.sh"' EXIT
"$HERE/up.sh"
"$HERE/x" env KVBATON_RIG_STATE="$STATE" HF_HUB_OFFLINE=1 "$@"
