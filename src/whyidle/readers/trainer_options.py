"""What common trainers call each setting."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class RecipeOptions:
    """A trainer's options that change with its batch size."""

    file: str  # A pattern for the path of a frame that holds them while it trains.
    owner: str  # Of the options, in that frame.
    steps: str  # The run's length in updates, however it was given.
    limit: str
    accumulation: str
    update_counts: tuple[str, ...]
    batch_counts: tuple[str, ...] = ()
    batch_size: str = ""
    rate: str = ""
    has_flags: bool = True  # Where no call of the user's takes them.

    @property
    def names(self) -> list[str]:
        named = (self.limit, self.accumulation, self.batch_size, self.rate)
        return [*filter(None, named), *self.update_counts, *self.batch_counts]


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
    recipe: RecipeOptions | None = None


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
            "checkpointing=off": "gradient_checkpointing=False",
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
        recipe=RecipeOptions(
            "/transformers/trainer.py",
            "self.args",
            "self.state.max_steps",
            "max_steps",
            "gradient_accumulation_steps",
            ("warmup_steps", "eval_steps", "save_steps", "logging_steps"),
            batch_size="per_device_train_batch_size",
            rate="learning_rate",
        ),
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
        recipe=RecipeOptions(
            "lightning(/pytorch)?/trainer/trainer.py",
            "self",
            "self.estimated_stepping_batches",
            "max_steps",
            "accumulate_grad_batches",
            ("log_every_n_steps",),
            ("val_check_interval", "limit_train_batches"),
            has_flags=False,
        ),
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
        "/onmt/trainer.py",
        "",
        "",
        "flag",
        {"workers": "num_workers", "batch_size": "batch_size"},
        recipe=RecipeOptions(
            "/onmt/train_single.py",
            "opt",
            "opt.train_steps",
            "train_steps",
            "accum_count",
            (
                *("warmup_steps", "start_decay_steps", "decay_steps"),
                *("valid_steps", "save_checkpoint_steps", "report_every"),
            ),
            batch_size="batch_size",
            rate="learning_rate",
        ),
    ),
]

# Each is how a callee's name ends, and an argument's keyword and position.
Arguments = list[tuple[str, str, int | None]]
RATE_ARGUMENTS: Arguments = [
    ("OneCycleLR", "max_lr", 1),
    ("CyclicLR", "base_lr", 1),
    ("CyclicLR", "max_lr", 2),
    ("LR|Restarts", "eta_min", None),
    ("ReduceLROnPlateau", "min_lr", None),
    (r"optimizers\.[A-Z]\w+", "learning_rate", 0),
    ("Adam|AdamW|SGD|RMSprop", "learning_rate", None),
    ("(Cosine|Exponential|Polynomial|InverseTime)Decay(Restarts)?", "initial_learning_rate", 0),
    ("PiecewiseConstantDecay", "values", 1),
    ("PolynomialDecay", "end_learning_rate", 2),
    ("CosineDecay", "warmup_target", None),
]
# These count updates only if the scheduler is stepped with each.
COUNT_ARGUMENTS: Arguments = [
    ("CosineAnnealingLR", "T_max", 1),
    ("CosineAnnealingWarmRestarts", "T_0", 1),
    ("OneCycleLR", "total_steps", 2),
    ("OneCycleLR", "steps_per_epoch", None),
    ("LinearLR", "total_iters", 3),
    ("ConstantLR", "total_iters", 2),
    ("PolynomialLR", "total_iters", 1),
    (r"\bStepLR", "step_size", 1),
    ("MultiStepLR", "milestones", 1),
    ("SequentialLR", "milestones", 2),
    ("CyclicLR", "step_size_up", 3),
    ("CyclicLR", "step_size_down", 4),
    ("with_warmup", "num_warmup_steps", 1),
    ("with_warmup", "num_training_steps", 2),
    ("get_scheduler", "num_warmup_steps", 2),
    ("get_scheduler", "num_training_steps", 3),
]
KERAS_COUNT_ARGUMENTS: Arguments = [
    ("(Cosine|Exponential|Polynomial|InverseTime)Decay", "decay_steps", 1),
    ("CosineDecayRestarts", "first_decay_steps", 1),
    ("PiecewiseConstantDecay", "boundaries", 0),
    ("CosineDecay", "warmup_steps", None),
    ("ModelCheckpoint", "save_freq", None),
]
