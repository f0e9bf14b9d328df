#!/usr/bin/env bash
# Check, tune and measure the paper preset on a GPU. Each step can be broken off and repeated.
#
#   bash experiments/gpu.sh STEP [run_all.sh's options, such as --data-dir DIR]
#
#   check    the CUDA tests: a few steps of dscnl, plus, er and frozen under the paper preset
#   first    dscnl and plus at noise 0.3 and 0.6
#   tune     their learning rates and epochs, on the validation split
#   table    the paper's Table 2, er and der first
#   speed    accuracy against seconds, beside Avalanche (needs avalanche-lib)
#   memory   the GPU memory that training needs, in one epoch on generated images of PathMNIST's shape
#   tables   what is finished so far, in runs/blood-paper/tables
#
# DATASET=path takes another set, and JOBS=4 lets four runs of a step share the card.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHON=${PYTHON:-$root/.venv/bin/python}
dataset=${DATASET:-blood} out=runs/$(basename -- "${DATASET:-blood}" .npz)-paper options=("${@:2}")

sweep() {
    local command=("$PYTHON" -m experiments.sweep "$1" "$dataset" --preset paper --out "$out")
    if ((${JOBS:-1} == 1)); then
        "${command[@]}" "${@:2}" "${options[@]}"
    else
        "${command[@]}" "${@:2}" "${options[@]}" --print | xargs -r -d '\n' -n 1 -P "$JOBS" bash -c
    fi
}

case ${1:-} in
check) bash "$root/run_all.sh" test -k cuda ;;
first) sweep methods --methods dscnl plus --noise 0.3 0.6 ;;
tune) sweep tuning ;;
table)
    sweep methods --methods er der
    sweep methods
    ;;
speed) "$PYTHON" -m experiments.speed "$dataset" 0.3 --preset paper --jobs "${JOBS:-1}" "${options[@]}" ;;
memory)
    mkdir -p runs
    [[ -f runs/generated.npz ]] || "$PYTHON" -m experiments.generate runs/generated.npz
    bash "$root/run_all.sh" runs/generated.npz 0.3 --preset paper --epochs 1 --expert-epochs 1 "${options[@]}"
    ;;
tables) "$PYTHON" -m experiments.tables "$out" ;;
*)
    echo "error: give a step: check, first, tune, table, speed, memory or tables" >&2
    exit 2
    ;;
esac
