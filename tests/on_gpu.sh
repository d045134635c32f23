#!/usr/bin/env bash
# Checks the GPU back end, and then times it, with no network. Every stage runs, whatever the others did.
# The arguments are a Python, and the stages to run if not all.
set -uo pipefail
cd "$(dirname "$0")/.."
python=$1
shift
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
checks=(conformance kernels generation)
timings=(decode quantized prefill gptj_bfloat16 gptj_fp8 experts matmuls)
seconds=570

"$python" -c "import hypothesis, lamina.api, lamina.cli.chat, llguidance, triton, xdist" || exit
"$python" -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no GPU here')" || exit

limited() { timeout --kill-after 10 "$seconds" "$python" "$@"; }
# Most of a check's time goes into compiling kernels, so it takes several processes.
check() { limited -m pytest -m gpu --quiet --tb=short --numprocesses auto --maxprocesses 12 "$@"; }

run() {
  case $1 in
    conformance) check tests/backends/test_conformance.py ;;
    kernels) check tests/backends/triton tests/backends/cuda/test_matmuls.py ;;
    generation) check tests/backends/cuda/test_generation.py tests/bench/test_on_gpu.py tests/runner \
      tests/engine/test_{lookahead,batch_invariance}.py tests/distributed tests/checkpoint/quantized/test_readers.py ;;
    *) LAMINA_BACKEND=triton limited benchmarks/gpu.py "$1" ;;
  esac
}

stages=("$@")
[ $# -gt 0 ] || stages=("${checks[@]}" "${timings[@]}")
for stage in "${stages[@]}"; do
  if [[ " ${checks[*]} ${timings[*]} " != *" $stage "* ]]; then
    echo "there is no stage $stage; use ${checks[*]} ${timings[*]}" >&2
    exit 2
  fi
done

summary="" status=0
for stage in "${stages[@]}"; do
  echo "== $stage"
  SECONDS=0
  run "$stage"
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="TIMED OUT" status=1 ;;
    *) outcome=FAILED status=1 ;;
  esac
  summary+="$stage: $outcome in $SECONDS s"$'\n'
done
printf '\n%s' "$summary"
exit $status
