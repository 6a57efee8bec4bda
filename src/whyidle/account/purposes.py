"""Tells from a stack what the code is for: saving, logging, compiling or building a batch."""

import re

import numpy as np

from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.stacks import Frame, Stacks

_BY_FILE = [
    (Cause.INPUT, r"torch/utils/data/(dataloader|_utils/\w+)\.py"),
    (Cause.INPUT, r"keras/(src/)?trainers/data_adapters/.*|(grain|tensorflow_datasets)/.*"),
    (Cause.COMPILE, r"torch/(_dynamo/(symbolic_convert|output_graph|guards)|jit/_recursive)\.py"),
    (Cause.CHECKPOINT, r"(torch/distributed/checkpoint|safetensors|orbax)/.*"),
    (Cause.LOGGING, r"keras/.*(progbar|csv_logger|tensorboard)\w*\.py"),
    (
        Cause.LOGGING,
        r"(logging|loggers|tensorboardX?|wandb|mlflow|comet_ml|neptune|clearml|aim|matplotlib"
        r"|seaborn|loguru|rich)/.*",
    ),
]
_BY_FILE_AND_FUNCTION = [
    (Cause.CHECKPOINT, r"torch/serialization\.py:save"),
    (Cause.COMPILE, r"torch/jit/(_trace\.py:trace\w*|_script\.py:script)"),
    (Cause.LOGGING, r"tqdm/.*:(update|refresh|display|write|set_postfix|set_description)"),
    (Cause.GC, r"<built-in>:collect"),
]
# Only for work that no hook times. `log` must not match log_softmax or log_prob.
_BY_FUNCTION = [
    (Cause.CHECKPOINT, r"(\w*_)?(save|write|dump|store)_?(checkpoint|ckpt|model|state|weights)\w*"),
    (Cause.CHECKPOINT, r"save|save_pretrained|_?(save_)?snapshot"),
    (
        Cause.LOGGING,
        r"_?(log|report|plot|visuali[sz]e)"
        r"(_(?!soft|prob|lik|sum|var|sig|det|norm|mel|dens|abs|pdf|p$|z$|spec|prior|std)\w+)?"
        r"|\w+_(logs?|report|plot)|(write|dump|send|save)_(metrics|stats|history|summary)",
    ),
]
_BY_CODE = [
    (Cause.CHECKPOINT, r"\b(pickle\.dump|joblib\.dump|(np|numpy)\.save\w*)\("),
    (
        Cause.LOGGING,
        r"\b(json\.dumps?|os\.fsync|\w+\.(write|writerows?|writelines|flush|to_csv|savefig))\("
        r"|^print\(",
    ),
]
_BUILDS_BATCHES = re.compile(
    r"_?((get|next|make|load|fetch|read|build|sample|prepare|random)_\w*(batch|data)\w*"
    r"|\w*batches|batchify|collate\w*|__getitem__)"
)

_CALLS_BACK = re.compile(r"keras/.*callback\w*\.py:|/monitored_session\.py:(run|_call_hook\w+)$")
_FILES = [(cause, re.compile(f"(^|/){text}$")) for cause, text in _BY_FILE]
_PLACES = [(cause, re.compile(f"(^|/){text}$")) for cause, text in _BY_FILE_AND_FUNCTION]
_FUNCTIONS = [(cause, re.compile(text)) for cause, text in _BY_FUNCTION]
_CODE = [(cause, re.compile(text)) for cause, text in _BY_CODE]


def _known_purpose(frame: Frame) -> int:
    if frame.origin == "user":
        return ABSENT
    place = f"{frame.file}:{frame.function}"
    causes = [cause for cause, pattern in _FILES if pattern.search(frame.file)]
    causes += [cause for cause, pattern in _PLACES if pattern.search(place)]
    return causes[0] if causes else ABSENT


def _apparent_purpose(frame: Frame) -> int:
    if not frame.is_worth_naming:
        return ABSENT
    causes = [cause for cause, pattern in _FUNCTIONS if pattern.fullmatch(frame.function)]
    causes += [cause for cause, pattern in _CODE if pattern.search(frame.code or "")]
    return causes[0] if causes else ABSENT


def _is_callback(frame: Frame, caller: Frame) -> bool:
    return (
        frame.is_worth_naming
        and caller.origin == "framework"
        and bool(_CALLS_BACK.search(f"{caller.file}:{caller.function}"))
    )


def builds_batches(frame: Frame) -> bool:
    return frame.is_worth_naming and _BUILDS_BATCHES.fullmatch(frame.function) is not None


def purposes(stacks: Stacks, training: set[int], feeding: set[int]) -> Ints:
    """A cause for each stack, or ABSENT; index ABSENT works too. The outermost purpose wins.

    `training` holds the stacks that lead to the model. A wrapper that the whole loop runs
    under, such as a tracker's, says nothing about what happens inside.
    """
    by_frame = [
        known if (known := _known_purpose(frame)) != ABSENT else _apparent_purpose(frame)
        for frame in stacks.frames
    ]
    wrappers = {(frame.file, frame.function) for frame in map(stacks.leaf, training)}
    wraps = [(frame.file, frame.function) in wrappers for frame in stacks.frames]
    result = [ABSENT] * (len(stacks) + 1)
    for node, (parent, number) in enumerate(
        zip(stacks.node_parent, stacks.node_frame, strict=True)
    ):
        if result[parent] != ABSENT:
            result[node] = result[parent]
        elif node in feeding:
            result[node] = Cause.INPUT
        elif node not in training:
            frame = stacks.frames[number]
            if not wraps[number]:
                result[node] = Cause.INPUT if builds_batches(frame) else by_frame[number]
                if (
                    result[node] == ABSENT
                    and parent != ABSENT
                    and _is_callback(frame, stacks.leaf(parent))
                ):
                    result[node] = Cause.LOGGING
            elif frame.is_worth_naming:
                causes = [cause for cause, pattern in _CODE if pattern.search(frame.code or "")]
                result[node] = causes[0] if causes else ABSENT
    return np.array(result, dtype=np.int64)
