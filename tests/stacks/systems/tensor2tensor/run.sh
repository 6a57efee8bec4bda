#!/bin/sh
# Activate the venv first. Usage: [WRAP=...] ./run.sh TOKENS_PER_BATCH STEPS [more t2t-trainer flags]
set -e; cd "$(dirname "$0")"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"  # On busy cores, two are far slower.
B=${1:-4096}; N=${2:-30}; [ $# -ge 2 ] && shift 2 || shift $#
export NO_GCE_CHECK=true
[ -d data ] || python make_data.py
rm -rf out
exec $WRAP t2t-trainer --problem=algorithmic_reverse_binary40 --model=transformer --hparams_set=transformer_tiny \
  --hparams="batch_size=$B" --data_dir=data --tmp_dir=tmp --output_dir=out --train_steps="$N" \
  --schedule=train --log_step_count_steps=10 "$@"
