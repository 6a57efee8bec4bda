"""What common trainers call each setting."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Trainer:
    file: str  # A pattern for the path of its training loop.
    callee: str  # How the name of the call that takes its options ends.
    usual_callee: str
    form: Literal["flag", "override"]  # On the command line.
    # By a fix's name or its name=value, or by what stalls: the option, and any value of its own.
    options: dict[str, str]
    # Spellings that hold in place of those if a file beside the loop's has their name.
    newer: tuple[str, dict[str, str]] = ("", {})
    caveats_on_cpu: dict[str, str] = field(default_factory=dict)
    # By what stalls: the option that must be "steps", or else its count of steps is ignored.
    strategies: dict[str, str] = field(default_factory=dict)


TRAINERS = [
    Trainer(
        "/transformers/trainer.py",
        r"TrainingArguments|(SFT|DPO|GRPO|KTO|ORPO|CPO|RLOO|Reward)Config",
        "TrainingArguments",
        "flag",
        {
            "workers": "dataloader_num_workers",
            "evaluation_workers": "dataloader_num_workers",
            "prefetch": "dataloader_prefetch_factor",
            "persistent_workers": "dataloader_persistent_workers",
            "pin_memory": "dataloader_pin_memory",
            "batch_size": "per_device_train_batch_size",
            "bucket": "group_by_length",
            "tf32": "tf32",
            "autocast=bf16": "bf16=True",
            "autocast=fp16": "fp16=True",
            "compile=true": "torch_compile",
            "compile=cuda-graphs": 'torch_compile_mode="reduce-overhead"',
            "fused_optimizer": 'optim="adamw_torch_fused"',
            "evaluation": "eval_steps",
            "checkpoint": "save_steps",
            "logging": "logging_steps",
            "loss_check": "logging_nan_inf_filter=False",
        },
        ("training_args.py", {"bucket": 'train_sampling_strategy="group_by_length"'}),
        strategies={
            "evaluation": "eval_strategy",
            "checkpoint": "save_strategy",
            "logging": "logging_strategy",
        },
    ),
    Trainer(
        "lightning(/pytorch)?/trainer/trainer.py",
        "Trainer",
        "Trainer",
        "flag",
        {
            "autocast=bf16": 'precision="bf16-mixed"',
            "autocast=fp16": 'precision="16-mixed"',
            "cudnn_benchmark": "benchmark",
            "debug": "detect_anomaly=False",
            "evaluation": "check_val_every_n_epoch",
            "logging": "log_every_n_steps",
        },
    ),
    Trainer(
        "/ultralytics/engine/trainer.py",
        "train",
        "train",
        "override",
        {
            "workers": "workers",
            "batch_size": "batch",
            "compile=true": "compile",
            "cache": 'cache="ram"',
        },
        caveats_on_cpu={"workers": "Ultralytics uses none while it trains on a CPU."},
    ),
    Trainer(
        "/onmt/trainer.py", "", "", "flag", {"workers": "num_workers", "batch_size": "batch_size"}
    ),
]
