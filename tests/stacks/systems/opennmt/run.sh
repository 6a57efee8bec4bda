#!/bin/sh
# Activate the venv first. Usage: [WRAP=...] ./run.sh BATCH STEPS [more onmt_train flags]
set -e; cd "$(dirname "$0")"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"  # On busy cores, two are far slower.
B=${1:-4}; N=${2:-40}; [ $# -ge 2 ] && shift 2 || shift $#
[ -f data/train.src ] || python make_data.py
[ -f data/vocab.src ] || onmt_build_vocab -config config.yaml -n_sample -1
exec $WRAP onmt_train -config config.yaml -batch_size "$B" -train_steps "$N" -report_every 10 "$@"
