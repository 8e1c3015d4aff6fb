#!/bin/bash
# Tests and benchmarks the GPU path from a plain source tree, with no download and no C++ extension.
# `check.sh quantized` does so for quantised weights and FP8 KV, `check.sh flagships` for layers of
# DeepSeek V3 and gpt-oss, `check.sh long-context` for layers of Qwen3.5 and GLM-5, and plain
# `check.sh` for the rest.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/src:$PWD/cli:$PWD/router$(printf ":%s" "$PWD"/services/*/)${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 PYTHONUNBUFFERED=1
"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")
torch.cuda.mem_get_info()[0] > 70 << 30 or sys.exit("the check needs 70 GiB of free GPU memory")' || exit
RANDOM_MODELS=$(mktemp -d) && export RANDOM_MODELS || exit
trap 'rm -rf "$RANDOM_MODELS"' EXIT

failed=0
kernel_tests() {
    # Compiling is most of these tests' time, so they run side by side.
    OMP_NUM_THREADS=1 "$python" -m pytest -q -n 8 --ignore tests/kernels/cuda/test_compiling.py tests/kernels/cuda "$@"
}
gpu_tests() {
    "$python" -m pytest -q -rP --show-capture=stdout -m gpu "$@"
}
check_flagships() {
    gpu_tests tests/gpu -k "flagship and ($1 or $2)" || failed=1
    "$python" -m benchmarks.gpu "$RANDOM_MODELS" --flagships "$1" "$2" || failed=1
}
if [ "${1:-}" = quantized ]; then
    kernel_tests -k "quantized or fp8" &
    OMP_NUM_THREADS=2 gpu_tests -n 4 tests/gpu/test_quantized.py || failed=1
    wait $! || failed=1
    gpu_tests tests/gpu/test_handoff.py -k quantized || failed=1
elif [ "${1:-}" = flagships ]; then
    check_flagships DeepSeek-V3-2-layers gpt-oss-20b-4-layers
elif [ "${1:-}" = long-context ]; then
    check_flagships Qwen3.5-35B-A3B-4-layers GLM-5-3-layers
else
    kernel_tests -k "not (quantized or fp8)" &
    gpu_tests tests/gpu tests/offload tests/cli/test_doctor.py -k "not (quantized or flagship)" || failed=1
    wait $! || failed=1
    "$python" -m benchmarks.gpu "$RANDOM_MODELS" || failed=1
fi
exit $failed
