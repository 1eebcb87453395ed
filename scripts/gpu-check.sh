#!/usr/bin/env bash
# Builds and runs the native tests and benchmark, on the first GPU if there is one. Needs PyTorch (or LIBTORCH), CMake,
# a C++20 compiler and nvcc, but no Node.
#
# Usage: scripts/gpu-check.sh [BUILD_FOLDER]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build=${1:-$root/build/gpu-check}

locate="import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
if ! libtorch=${LIBTORCH:-$("${PYTHON:-python3}" -c "$locate" 2>/dev/null)}; then
  echo "gpu-check: ${PYTHON:-python3} has no PyTorch. Set PYTHON to one that has, or LIBTORCH to a libtorch folder." >&2
  exit 2
fi

cmake -S "$root" -B "$build" -DLIBTORCH="$libtorch"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" \
  --target native_tests native_bench

device=cpu
if [[ $(nvidia-smi -L 2>/dev/null) == *"GPU "* ]]; then
  device=cuda
  export COHORT_TEST_GPU=1
fi

# A failed test must not cost the figures: time on a GPU is dear.
status=0
"$build/native_tests" || status=1
for dtype in bfloat16 float32; do
  "$build/native_bench" $device $dtype "$build/bench-$dtype.json" || status=1
done
if [[ $device == cpu ]]; then echo "gpu-check: nvidia-smi shows no GPU, so all of this ran on the CPU."; fi
exit $status
