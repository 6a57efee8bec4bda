"""What the code of frameworks and common libraries is known to do, by its file and function."""

import re

from whyidle.model.cause import Cause
from whyidle.model.stacks import Frame

# Each matches the end of `file:function`.
_PURPOSES = [
    (Cause.INPUT, r"torch/utils/data/(dataloader|_utils/\w+)\.py:.*"),
    (Cause.INPUT, r"keras/(src/)?trainers/data_adapters/.*|(grain|tensorflow_datasets)/.*"),
    (
        Cause.COMPILE,
        r"torch/(_dynamo/(symbolic_convert|output_graph|guards)|jit/_recursive)\.py:.*",
    ),
    (Cause.CHECKPOINT, r"(torch/distributed/checkpoint|safetensors|orbax)/.*"),
    (Cause.LOGGING, r"keras/.*(progbar|csv_logger|tensorboard)\w*\.py:.*"),
    (Cause.LOGGING, r"(logging|loggers|tensorboardX?|wandb|mlflow|comet_ml|neptune|clearml)/.*"),
    (Cause.LOGGING, r"(aim|matplotlib|seaborn|loguru|rich)/.*"),
    (Cause.CHECKPOINT, r"torch/serialization\.py:save"),
    (Cause.COMPILE, r"torch/jit/(_trace\.py:trace\w*|_script\.py:script)"),
    (Cause.LOGGING, r"tqdm/.*:(update|refresh|display|write|set_postfix|set_description)"),
    (Cause.GC, r"<built-in>:collect"),
]
_PATTERNS = [(cause, re.compile(f"(^|/)({text})$")) for cause, text in _PURPOSES]
_STARTUP_PARTS = [
    (part, re.compile(text))
    for part, text in (
        ("imports", r"^<frozen importlib"),
        (
            "data",
            r"/(utils/data|datasets|pandas|pyarrow|polars|PIL|h5py|python/data|data_adapters)/",
        ),
        ("data", r"/tokenization_\w+\.py|/numpy/lib/_?npyio|/(csv|tarfile|zipfile|gzip|glob)\.py"),
        ("first step", r"torch/(nn/modules/module\.py:_call_impl|autograd/|_tensor\.py:backward)"),
        ("first step", r"torch/optim/.*:(step|wrapper)$"),
        (
            "model",
            r"torch/(nn/|optim/|serialization|cuda/__init__)|/modeling_\w+\.py|/safetensors/",
        ),
        ("model", r"/(timm|torchvision)/models/|/flax/|keras/(src/)?(layers|saving|initializers)/"),
    )
]
_CALLS_BACK = re.compile(r"keras/.*callback\w*\.py:|/monitored_session\.py:(run|_call_hook\w+)$")
_READS_RESULT = ("_value", "_numpy", "numpy", "block_until_ready", "__array__", "item")


def known_purpose(frame: Frame) -> Cause | None:
    place = "" if frame.origin == "user" else f"{frame.file}:{frame.function}"
    return next((cause for cause, pattern in _PATTERNS if pattern.search(place)), None)


def startup_part(frame: Frame) -> str | None:
    if frame.origin == "user":
        return None
    place = f"{frame.file}:{frame.function}"
    part = next((part for part, pattern in _STARTUP_PARTS if pattern.search(place)), None)
    return "compile" if known_purpose(frame) == Cause.COMPILE else part


def calls_back(frame: Frame) -> bool:
    return frame.origin == "framework" and bool(
        _CALLS_BACK.search(f"{frame.file}:{frame.function}")
    )


def reads_result(frame: Frame) -> bool:
    """In a graph runtime, whose profile shows no such wait."""
    return frame.origin == "framework" and frame.function in _READS_RESULT


def waits_for_worker(frame: Frame) -> bool:
    return frame.origin == "framework" and frame.function == "_try_get_data"


def waits_for_thread(frame: Frame) -> bool:
    return frame.file.endswith("/threading.py") and frame.function in (
        "wait",
        "_wait_for_tstate_lock",
        "join",
    )


def meets_ranks(frame: Frame) -> bool:
    """A backward pass does too, where there are ranks."""
    return bool(
        re.search(r"/(torch/(distributed|nn/parallel)|horovod|deepspeed/comm)/", frame.file)
    )


def calls_module(frame: Frame) -> bool:
    return frame.origin == "framework" and frame.function == "_call_impl"


def is_transform(frame: Frame) -> bool:
    return bool(re.search(r"/(torch(vision|audio)/transforms|albumentations|kornia)/", frame.file))


def updates_weights(frame: Frame) -> bool:
    return "/torch/optim/" in frame.file


def fetches_batch(frame: Frame) -> bool:
    """Where no hook times it."""
    return bool(re.search(r"tensorflow\w*/python/data/ops/iterator_ops\.py$", frame.file))


def is_framework_itself(frame: Frame) -> bool:
    """NumPy's lines are named as seldom as a framework's, but their time is the job's."""
    return frame.origin == "framework" and "numpy" not in frame.file.rpartition("-packages")[2][:7]
