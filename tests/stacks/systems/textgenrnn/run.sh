#!/bin/sh
# Activate the venv first. Usage: [WRAP=...] ./run.sh BATCH LINES [EPOCHS]   (steps = about 62*LINES/BATCH)
set -e; cd "$(dirname "$0")"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"  # On busy cores, two are far slower.
python make_data.py "${2:-90}"
exec $WRAP python train.py "${1:-128}" "${3:-1}"
