import shlex

import pytest

from whyidle.model.secrets import command_line, without_secrets


@pytest.mark.parametrize(
    "command",
    [
        "python train.py SOLVER.IMS_PER_BATCH=16 SOLVER.IMS_PER_BATCH 16 MODEL=resnet50",
        "python train.py --label-key text --sort-key=length --monkey 3 --key_dim 64",
        "python train.py --pad-token '<pad>' --max-tokens 4096 --tokenizer gpt2 eos_token=x",
        "env ARCH=resnet50 NCCL_SOCKET_IFNAME=enp3s0f0 python train.py --image_token '<image>'",
        "python train.py --use_auth_token --epochs 3",
        "env CUDA_VISIBLE_DEVICES=0,1 WANDB_MODE=offline DATA=/data/imagenet2012 python train.py",
        "sh -c 'OMP_NUM_THREADS=4 python train.py data.label_key=y'",
    ],
)
def test_a_command_without_secrets_stays_as_it_is(command):
    assert command_line(without_secrets(shlex.split(command))) == command


@pytest.mark.parametrize(
    "command",
    [
        "python train.py --api-key SECRET --hf_token=SECRET --password SECRET --key SECRET",
        "python train.py logger.wandb.api_key=SECRET +hub.token=SECRET --hubToken SECRET",
        "env WANDB_API_KEY=SECRET SERVICE_KEY=SECRET OTHER=SECRET42abc python train.py",
        "sh -c 'HF_TOKEN=SECRET python train.py --client-secret SECRET'",
        "python train.py --hf-key hf_SECRET --aws_key=SECRET --hftoken SECRET --password -SECRET",
        "env -u X DB_PASS=SECRET SLACK_HOOK=https://host/SECRET python train.py",
        "srun --export=ALL,HF_AUTH=SECRET python train.py",
        "python train.py --store postgresql://me:SECRET@db/runs",
    ],
)
def test_secrets_are_hidden_and_the_command_says_so(command):
    shown = command_line(without_secrets(shlex.split(command)))
    assert "SECRET" not in shown and "train.py" in shown and "# put your secret back" in shown
