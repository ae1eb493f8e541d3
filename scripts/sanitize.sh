#!/usr/bin/env bash
# Runs tests under compute-sanitizer, on a GPU: sanitize.sh memcheck|racecheck [pytest arguments].
# PYTHON names the interpreter to use; run scripts/test.sh first, which installs what it needs.
set -eu
tool=${1:?usage: sanitize.sh memcheck|racecheck [pytest arguments]}
shift
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Without Torch's caching, each tensor is an allocation of its own, so that any overrun shows.
# Graphs and memory statistics need the caching. Torch's own kernels are left unchecked.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 exec compute-sanitizer --tool "$tool" --error-exitcode 1 \
  --target-processes all --report-api-errors no \
  --kernel-name 'regex=^(mxfp4|fp8_|rms_norm|mla_rope|e5m6|int4|fake_quant|sum_|sort_routes)' \
  "${PYTHON:-python3}" -m pytest -q --tb=short \
  -k 'not (graph or scratch or workspace or dependent_launch)' \
  --ignore tests/test_compile.py --ignore tests/test_portable.py --ignore tests/test_warm_up.py \
  --ignore tests/test_evaluate.py --ignore tests/test_library.py --ignore tests/test_vllm.py "$@"
