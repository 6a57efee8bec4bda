#!/bin/sh
# Activate the venv first. Usage: [WRAP="py-spy record ... --"] ./run.sh [--batch 32 --epochs 1 --memory-mode partial]
set -e; cd "$(dirname "$0")"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"  # On busy cores, two are far slower.
export FLAIR_CACHE_ROOT=cache HF_HUB_OFFLINE=1
[ -d data ] || python make_data.py
exec $WRAP python train.py "$@"
