#!/usr/bin/env bash
# Builds, tests, sanitizes and times gradnorm on this machine's GPU, with no network.
# Usage: gpu_check.sh FOLDER [STEP...]. It goes on after a failure. Without a GPU it is a dry run.
# Each part writes its result to FOLDER as it ends. All share TOTAL_SECONDS, by default 570, and a part
# that finds none left is listed as not run. `sweep` runs only if it is named. BENCH has the options
# of the benchmark.
set -uo pipefail
out=$(realpath -m "$1")
shift
steps=${*:-kernels adamw tests sanitize bench guard}
python=${PYTHON:-python3}
total=${TOTAL_SECONDS:-570}
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit
: >"$out/summary.txt"
: >"$out/log.txt"
optional="accelerate deepspeed lightning matplotlib plotly pytorch_lightning tensorboard transformers"
site=$PWD/build/gpu-check
export PYTHONPATH=$site:$PWD/tests/support${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

step() {
  local name=$1 limit=$2 start=$SECONDS verdict=ok log left=$((total - SECONDS))
  shift 2
  if ((left < 15)); then
    printf '%-24s not run: no time was left\n' "$name" | tee -a "$out/summary.txt"
    return
  fi
  ((limit < left)) || limit=$left
  # Interrupted, pytest still prints the tracebacks that it has, and any other program its own.
  log=$(timeout --signal=INT --kill-after=10 "$limit" "$@" 2>&1)
  case $? in
    0) ;;
    124 | 137) verdict="FAILED (out of time)" ;;
    *) verdict=FAILED ;;
  esac
  printf '\n===== %s\n%s\n' "$name" "$log" | flock "$out" tee -a "$out/log.txt" >/dev/null
  printf '%-24s %-7s %4d s\n' "$name" "$verdict" $((SECONDS - start)) | tee -a "$out/summary.txt"
}
wanted() { [[ " $steps " == *" $1 "* ]]; }

capability=$($python -c '
import torch
print("%d.%d" % torch.cuda.get_device_capability() if torch.cuda.is_available() else "")')
[[ $capability ]] || echo "No GPU: this is a dry run, and no GPU kernel runs" | tee -a "$out/summary.txt"

rm -rf "$site"
TORCH_CUDA_ARCH_LIST=${capability:-9.0} step build 150 \
  $python -m pip install --no-index --no-build-isolation --no-deps --target "$site" .

# PYTHONSAFEPATH keeps the sources off the path. Without a GPU, the same tests run on the CPU.
run_tests() {
  local name=$1 limit=$2 marks='not (slow or trainers)'
  shift 2
  [[ $capability ]] && marks="gpu and $marks"
  PYTHONSAFEPATH=1 OMP_NUM_THREADS=1 step "$name" "$limit" $python -m pytest -q -m "$marks" \
    --tb=short -rfE --skip-missing "$optional" "$@"
}

# The first five minutes: each kernel against float64, and then AdamW's speed on an idle GPU.
kernels=(decide rule_kernel statistics update update_bf16 follow)  # test_decide.py has pack and unpack too
if wanted kernels; then
  for kernel in "${kernels[@]}"; do run_tests "$kernel" 180 "tests/stages/test_$kernel.py" & done
  PYTHONSAFEPATH=1 step self-test 180 $python -m gradnorm &
  wait
fi
if wanted adamw; then
  [[ $capability ]] && sizes="1024 2048" || sizes=8
  step adamw-bandwidth 110 $python -m bench.adamw_bandwidth --mib $sizes --out "$out/adamw.md"
fi

# These steps time nothing, so they share the GPU. The tests go by folder.
if wanted tests && [[ $capability ]]; then
  wanted kernels && tested=$(printf -- '--ignore=tests/stages/test_%s.py ' "${kernels[@]}")
  for folder in stages optim backends clipper master; do
    run_tests "tests-$folder" "$total" "tests/$folder" ${tested:-} -n 2 --dist loadgroup &
    others="${others:-} --ignore=tests/$folder"
  done
  run_tests tests-others "$total" $others -n 4 --dist loadgroup &
fi
if wanted sanitize && [[ $capability ]]; then
  for run in memcheck:cuda racecheck:cuda synccheck:cuda initcheck:cuda memcheck:triton; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "${run/:/-}" 150 compute-sanitizer --tool "${run%:*}" \
      --error-exitcode 1 $python tests/backends/exercise.py cuda "${run#*:}" &
  done
elif wanted sanitize; then
  step exercise 150 $python tests/backends/exercise.py cpu cpu
fi
wait

if wanted bench; then step bench "$total" $python -m bench ${BENCH:---quick} --out "$out"; fi
if wanted guard && [[ $capability ]] && $python -c 'import transformers' 2>/dev/null; then
  step guard 120 $python -m bench.guard --seconds 5
fi
if wanted sweep; then step sweep 90 $python -m bench.sweep; fi
cat "$out/summary.txt"
! grep -q FAILED "$out/summary.txt"
