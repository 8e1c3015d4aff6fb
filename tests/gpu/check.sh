#!/bin/bash
# check.sh [ITEM...]: tests and benchmarks the GPU path from a plain source tree, with no download
# and no C++ extension. `check.sh --list` names the items, and docs/gpu.md describes them.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
PYTHONPATH=$(printf "%s:" "$root"{,/src,/cli,/router} "$root"/services/*/)${PYTHONPATH:-}
export PYTHONPATH=${PYTHONPATH%:}
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 PYTHONUNBUFFERED=1
exec "${PYTHON:-python3}" -m tests.gpu.check "$@"
