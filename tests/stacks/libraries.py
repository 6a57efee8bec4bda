"""How each library is run, healthy and with its planted fault, and how its own log is read."""

import json
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass


def as_printed(output):
    steps, samples_per_s = json.loads(re.search(r"OWN (\[.*\])", output)[1])
    return steps, "samples_per_s", samples_per_s


def of_flair(output):
    """Its own samples/sec is a mean since the epoch began."""
    lines = re.findall(r"iter (\d+)/\d+ .* time \(sec\): ([\d.]+)", output)
    (first, first_s), *_, (last, last_s) = [(int(n), float(s)) for n, s in lines if int(n) >= 20]
    return last, "step_ms", 1000 * (last_s - first_s) / (last - first)


def of_opennmt(output):
    rates = re.findall(r"Step +(\d+)/.*; +(\d+)/ *\d+ tok/s", output)
    return int(rates[-1][0]), "tokens_per_s", statistics.harmonic_mean(int(n) for _, n in rates[2:])


def of_textgenrnn(output):
    epochs = re.findall(r"(\d+)/\1 \[=+\] - \d+s (\d+)ms/step", output)
    return sum(int(steps) for steps, _ in epochs), "step_ms", int(epochs[-1][1])


def of_tensor2tensor(output):
    rates = re.findall(r"INFO:tensorflow:global_step/sec: ([\d.]+)", output)
    steps = int(re.findall(r"Saving checkpoints for (\d+)", output)[-1])
    return steps, "step_ms", statistics.mean(1000 / float(rate) for rate in rates[2:])


@dataclass
class Library:
    environment: str
    healthy: str
    rule: str  # That its planted fault must get.
    faulty: str = ""  # By default, the healthy command with --fault.
    true_findings: tuple = ()  # That the healthy run has by right.
    own_log: Callable = as_printed
    is_system: bool = False  # Its recipe is in systems/.


def system(name, arguments, faulty, own_log, true_findings=()):
    return Library(
        name, f"sh run.sh {arguments}", "slow-input", faulty, true_findings, own_log, True
    )


LIGHTNING = "python with_lightning.py +batch_size=32 +workers=0 +latency_s=0 +validation_latency_s="
OPENNMT = "-config config.yaml -batch_size 4 -train_steps 60 -report_every 10 -num_workers 0"
LIBRARIES = {
    "Hugging Face Trainer": Library("transformers", "python with_transformers.py", "slow-input"),
    "TRL": Library("trl", "python with_trl.py", "forced-gc"),
    "Accelerate": Library(
        "accelerate", "accelerate launch --cpu with_accelerate.py", "python-overhead"
    ),
    "Lightning with Hydra": Library(
        "lightning", LIGHTNING + "0", "evaluation-stall", LIGHTNING + "0.02"
    ),
    "timm": Library("timm", "python with_timm.py", "checkpoint-stall"),
    "Ultralytics": Library("ultralytics", "python with_ultralytics.py", "slow-input"),
    # Its policy is two layers of 64.
    "Stable-Baselines3": Library(
        "stable-baselines3",
        "python with_stable_baselines3.py",
        "rollout-stall",
        "",
        ("launch-bound",),
    ),
    "sentence-transformers": Library(
        "sentence-transformers", "python with_sentence_transformers.py", "per-sample-loop"
    ),
    "Ray Train": Library("ray", "python with_ray.py", "slow-input"),
    "PyTorch Geometric": Library("torch-geometric", "python with_torch_geometric.py", "slowdown"),
    "Flax": Library("flax", "python with_flax.py", "slow-input"),
    "FSDP2": Library(
        "fsdp2", "torchrun --nproc-per-node=2 --master-addr=127.0.0.1 with_fsdp2.py", "straggler"
    ),
    "flair": system("flair", "", "python slow_flair.py", of_flair, ("per-sample-loop",)),
    "OpenNMT-py": system("opennmt", "4 60", f"python slow_opennmt.py {OPENNMT}", of_opennmt),
    "textgenrnn": system(
        "textgenrnn", "128 120 2", "python slow_textgenrnn.py 128 2", of_textgenrnn
    ),
    "tensor2tensor": system(
        "tensor2tensor",
        "1024 80",
        "sh run.sh 1024 80 --t2t_usr_dir=slow_tensor2tensor "
        "--hparams=batch_size=1024,batch_shuffle_size=0",
        of_tensor2tensor,
    ),
}
