#!/usr/bin/env bash
# Runs tests under compute-sanitizer, on a GPU: sanitize.sh memcheck|racecheck [pytest arguments].
# PYTHON names the interpreter to use; run scripts/test.sh first, which installs what it needs.
set -eu
tool=${1:?usage: sanitize.sh memcheck|racecheck [pytest arguments]}
shift
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Without Torch's caching, each tensor is an allocation of its own, and the padding keeps an overrun
# from landing in the next one. Torch's own kernels are left unchecked. By default, racecheck would
# take every core in each of pytest's workers, and backtraces would keep every tensor alive.
declare -A flags=([memcheck]='--padding 16384' [racecheck]='--racecheck-num-workers 1')

sanitized() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    ${flags[$1]:-} --target-processes all --report-api-errors no --show-backtrace no \
    --kernel-name 'regex=^(mxfp4|fp8_|rms_norm|mla_rope|e5m6|int4|fake_quant|sum_|sort_|list_tiles|widen).*' \
    "${PYTHON:-python3}" "${@:2}"
}

if ! grep -q 'Invalid __global__ read' <<<"$(sanitized memcheck -m tests.planted_overrun 2>&1)"; then
  echo "compute-sanitizer missed the fault in tests/planted_overrun.py, so it would prove nothing." >&2
  exit 1
fi

# Graphs and memory statistics need the caching, and the files left out test no further kernel.
sanitized "$tool" -m pytest -q --tb=short \
  -k 'not (graph or scratch or workspace or dependent_launch)' \
  --ignore=tests/runtime/test_{compile,portable,warm_up,library}.py --ignore=tests/tooling \
  --ignore=tests/integrations/test_{vllm,transformers{,_convert,_loading,_saving},example}.py "$@"
