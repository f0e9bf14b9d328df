#!/usr/bin/env bash
# The whole pipeline: two to five minutes on two CPU cores for blood, and one or two for digits.
#
#   bash run_all.sh blood 0.3 [options]    # --help lists the options
#   bash run_all.sh digits 0.3             # needs no download
#   bash run_all.sh test
#
# Repeat a command to go on from where it stopped. The first use makes .venv beside this file;
# PYTHON=/path/to/python uses that interpreter as it is.
set -euo pipefail
here=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)

if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$here/.venv/bin/python
    bash "$here/support/set_up.sh" # makes .venv if need be, with the torch that fits the GPU
fi

export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH}
if [[ ${1:-} == test ]]; then
    exec "$PYTHON" -m pytest "$here/tests" "${@:2}"
fi
for word in "${@:---help}"; do
    [[ $word == -h || $word == --help ]] && exec "$PYTHON" "$here/01_make_noisy.py" --run-all --help
done

# A thread that waits for another soon sleeps. Spinning stalls the run if other programs are busy.
export GOMP_SPINCOUNT=${GOMP_SPINCOUNT:-10000}
killed="error: the system killed a stage, most likely for memory: lower --size or the batch sizes"
trap '(($? != 137)) || echo "$killed" >&2' EXIT

stages=(
    01_make_noisy.py    # corrupt the labels, cut the tasks
    02_filter.py        # pick each task's clean samples
    03_sample_memory.py # fill the replay memory
    04_replay_train.py  # train, task after task
    05_eval.py          # tables, results.json and figures
)
# Each is run as `python STAGE --run-all ARGUMENTS`, and then skips the tasks that it has finished.
# They share one process, so that torch is loaded once.
"$PYTHON" "$here/collection/in_turn.py" "${stages[*]}" "$@"
