"""Divides the building of batches into the stages that the user knows, such as each transform."""

import re
from collections import defaultdict
from typing import NamedTuple

from whyidle.account.places import at
from whyidle.model.report import Place
from whyidle.model.stacks import Frame
from whyidle.readers.known_code import is_transform
from whyidle.rules.common.input_work import building_lines, slowest_loader
from whyidle.rules.common.rule import CHANGES_LEARNING, Claim, DeviceContext

DECODING, READING, COLLATING = "decoding", "reading", "collating"
LEAST_SHARE, LEAST_CACHED_SHARE, LEAST_KNOWN_SHARE = 0.1, 0.15, 0.4
LEAST_CONVERTING_SHARE = 0.25
MOST_NAMED = 4
LEAST_PIXEL_RATIO = 6  # A random crop needs some to choose from.
_DECODER = re.compile(
    r"/PIL/ImageFile\.py:load$|/torchvision/io/image\.py:decode_|/soundfile\.py:read$"
    r"|/librosa/core/audio\.py:load$|/torchaudio/.*:load$"
)
# OpenCV is compiled, so its caller's line is the innermost frame.
_OPENCV_DECODER = re.compile(r"\bim(read|decode)\(")
_READER = re.compile(r"/PIL/Image\.py:open$|/numpy/lib/_?npyio(_impl)?\.py:load$|:pil_loader$")
_CONTAINERS = re.compile(r"Compose|Sequential|OneOf|SomeOf|Random(Apply|Choice|Order)|Transform$")
_NOT_RANDOM = re.compile(r"(PIL)?To(Tensor|Image|Dtype)|Normalize|Resize|CenterCrop|Grayscale|Pad")
_SHRINKS = re.compile(r"Crop$|^Resize$")


class Stages(NamedTuple):
    shares: dict[str, float]  # Largest first.
    files: list[str]  # The user's own.
    transform_lists: list[list[Frame]]
    pixel_ratio: float  # Of the pictures as they are decoded, to those in a batch. Zero if unknown.

    @property
    def is_worth_caching(self) -> bool:
        return self.shares.get(DECODING, 0) >= LEAST_CACHED_SHARE

    @property
    def only_converts(self) -> bool:
        """Whether the time goes on transforms that draw nothing at random, and no other is seen."""
        listed = (call.function for calls in self.transform_lists for call in calls)
        converting = sum(each for name, each in self.shares.items() if name != COLLATING)
        names = {*self.shares, *listed} - {COLLATING}
        return converting >= LEAST_CONVERTING_SHARE and all(map(_NOT_RANDOM.fullmatch, names))


def stages_of(context: DeviceContext) -> Stages:
    stacks, lines, run = context.recording.stacks, building_lines(context), context.run
    shares: dict[str, float] = defaultdict(float)
    for stack, weight in lines.items():
        if stage := _stage(stacks.walk(stack)):
            shares[stage] += weight / sum(lines.values())
    seen = [*lines, *(each.built_at for each in (run.loaders if run else ()))]
    files = {n.file: None for stack in seen for n in stacks.walk(stack) if n.origin == "user"}
    used = (loader := slowest_loader(context)) and loader.picture_pixels
    ratio = run.decoded_pixels / used if run and run.decoded_pixels and used else 0
    ranked = dict(sorted(shares.items(), key=lambda each: -each[1]))
    return Stages(ranked, list(files), run.transform_lists if run else [], ratio)


def _stage(frames: list[Frame]) -> str | None:
    """Name the stage of a stack, whose innermost frame comes first."""
    names = [f"{each.file}:{each.function}" for each in frames]
    if any(map(_DECODER.search, names)) or (
        frames and _OPENCV_DECODER.search(frames[0].code or "")
    ):
        return DECODING
    classes = (each.class_name for each in frames[::-1] if is_transform(each))
    if transform := next((n for n in classes if n and not _CONTAINERS.search(n)), None):
        return transform
    if any(map(_READER.search, names)):
        return READING
    return COLLATING if any("collate" in each.function for each in frames) else None


def describe(stages: Stages, claim: Claim) -> None:
    """Rank the stages in a claim, and name the user's line for a transform that leads."""
    shares = {name: each for name, each in stages.shares.items() if each >= LEAST_SHARE}
    named = list(shares)[:MOST_NAMED]
    if sum(shares.values()) < LEAST_KNOWN_SHARE or named == [COLLATING]:
        return
    claim.message += f" Its stages: {', '.join(f'{n} {shares[n]:.0%}' for n in named)}."
    claim.evidence |= {f"{name}_share": round(shares[name], 2) for name in named}
    if DECODING in named and stages.pixel_ratio >= LEAST_PIXEL_RATIO:
        claim.message += f" Pictures are decoded at {stages.pixel_ratio:.0f} times the pixels used."
        claim.evidence["decoded_pixel_ratio"] = round(stages.pixel_ratio, 1)
        claim.advice.append(f"Or store them smaller, if the crops allow. {CHANGES_LEARNING}")
    for name in (each for each in named if each not in (DECODING, READING, COLLATING)):
        if found := _listed(name, stages):
            place, later = found
            own = [each for each in claim.where if each.file in stages.files]
            claim.where = [place, *(each for each in own if each.line != place.line)]
            shrinks = next(filter(_SHRINKS.search, later), None)
            if shrinks and not _SHRINKS.search(name):
                claim.advice.append(
                    f"{name} runs before {shrinks}{at([place])}, on the whole picture. Move it "
                    f"after. {CHANGES_LEARNING}"
                )
            return


def _listed(name: str, stages: Stages) -> tuple[Place, list[str]] | None:
    """Return where a list of transforms has this one, and the names of those after it."""
    for calls in stages.transform_lists:
        names = [each.function for each in calls]
        if name in names:
            call, later = calls[names.index(name)], names[names.index(name) + 1 :]
            return Place(call.file, call.line, call.code or "", "", "time"), later
    return None
