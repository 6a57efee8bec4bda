"""Tells from a stack what the code is for: saving, logging, compiling or building a batch.

Names only break ties. Code that was measured to be part of the training has none of these purposes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.recording import Samples
from whyidle.model.stacks import Frame, Stacks
from whyidle.readers.known_code import calls_back, is_framework_itself, known_purpose

MAIN_PURPOSE_SHARE = 0.2
_BY_FUNCTION = [
    (Cause.CHECKPOINT, r"(\w*_)?(save|write|dump|store)_?(checkpoint|ckpt|model|state|weights)\w*"),
    (Cause.CHECKPOINT, r"save|save_pretrained|_?(save_)?snapshot"),
    (Cause.LOGGING, r"_?(log|report|plot|visuali[sz]e)(_\w+)?|\w+_(logs?|report|plot)"),
    (Cause.LOGGING, r"(write|dump|send|save)_(metrics|stats|history|summary)"),
]
# Without a window, only the rest of its name tells a logarithm from a log.
_LOGARITHM = re.compile(
    r"log_(soft|prob|lik|sum|var|sig|det|norm|mel|dens|abs|pdf|[pz]$|spec|prior|std)"
)
_BY_CODE = [
    (Cause.CHECKPOINT, r"\b(pickle\.dump|joblib\.dump|(np|numpy)\.save\w*)\("),
    (Cause.LOGGING, r"\b(json\.dumps?|os\.fsync)\(|^print\("),
    (Cause.LOGGING, r"\b\w+\.(write|writerows?|writelines|flush|to_csv|savefig)\("),
]
_BUILDS_BATCHES = re.compile(
    r"_?((get|next|make|load|fetch|read|build|sample|prepare|random)_\w*(batch|data)\w*"
    r"|\w*batches|batchify|collate\w*|__getitem__)"
)


def builds_batches(frame: Frame) -> bool:
    return frame.is_worth_naming and _BUILDS_BATCHES.fullmatch(frame.function) is not None


def _purpose(frame: Frame, wraps_training: bool) -> int:
    """A wrapper that the whole loop runs under, such as a tracker's, says nothing by its name."""
    causes: list[Cause | None] = []
    if not wraps_training:
        causes += [Cause.INPUT if builds_batches(frame) else known_purpose(frame)]
        if frame.is_worth_naming and not _LOGARITHM.search(frame.function):
            causes += [cause for cause, name in _BY_FUNCTION if re.fullmatch(name, frame.function)]
    if frame.is_worth_naming:
        causes += [cause for cause, text in _BY_CODE if re.search(text, frame.code or "")]
    return next(filter(None, causes), ABSENT)


def classify_stacks(stacks: Stacks, training: Iterable[int], feeding: Iterable[int] = ()) -> Ints:
    """A cause for each stack, or ABSENT; index ABSENT works too. The outermost purpose wins.

    `training` holds stacks that run the model, and `feeding` those whose results are passed to it.
    """
    on_the_way, feeding = stacks.all_nodes(training), set(feeding)
    wrappers = {(frame.file, frame.function) for frame in map(stacks.leaf, on_the_way)}
    wraps = [(frame.file, frame.function) in wrappers for frame in stacks.frames]
    by_frame = list(map(_purpose, stacks.frames, wraps))
    result = [ABSENT] * (len(stacks) + 1)
    for node, parent in enumerate(stacks.node_parent):
        number = stacks.node_frame[node]
        if result[parent] != ABSENT:
            result[node] = result[parent]
        elif node in feeding:
            result[node] = Cause.INPUT
        elif node not in on_the_way:
            may_be_callback = stacks.frames[number].is_worth_naming and not wraps[number]
            is_callback = may_be_callback and parent != ABSENT and calls_back(stacks.leaf(parent))
            is_open = by_frame[number] == ABSENT
            result[node] = Cause.LOGGING if is_open and is_callback else by_frame[number]
    return np.array(result, dtype=np.int64)


def with_whole_calls(
    purpose: Ints, stacks: Stacks, training: Iterable[int], samples: Samples
) -> Ints:
    """Give a whole line of the loop the purpose that much of it has, so that it is one finding."""
    on_the_way, calls = stacks.all_nodes(training), [ABSENT] * (len(stacks) + 1)
    for node, parent in enumerate(stacks.node_parent):
        if node not in on_the_way:
            calls[node] = node if calls[parent] == ABSENT else calls[parent]
    times_ns: dict[int, Counter[int]] = defaultdict(Counter)
    for stack, weight_ns in sum_by(samples.stack, samples.weight_ns).items():
        times_ns[calls[stack]][int(purpose[stack])] += weight_ns
    result = purpose.copy()
    is_open = [not is_framework_itself(stacks.leaf(node)) for node in range(len(stacks))]
    for call, own in times_ns.items():
        for cause in (Cause.LOGGING, Cause.CHECKPOINT):
            if call != ABSENT and own[cause] >= MAIN_PURPOSE_SHARE * own.total() > 0:
                result[
                    (np.array(calls) == call) & (purpose == ABSENT) & np.append(is_open, False)
                ] = cause
    return result
