"""Chooses the source lines that a finding names."""

from collections import defaultdict
from pathlib import PurePath
from typing import Literal

from whyidle.account.result import LineWeights
from whyidle.model.columns import ABSENT
from whyidle.model.report import Place
from whyidle.model.stacks import Frame, Stacks

MOST_LINES = 4
LEAST_SHARE_OF_HEAVIEST = 0.2


def _place(frame: Frame, role: Literal["time", "caller", "setting"]) -> Place:
    return Place(frame.file, frame.line, frame.code, frame.function, role)


def heaviest(stacks: Stacks, lines: LineWeights) -> list[Place]:
    """The lines where the time goes, and then the user's own line that leads to the first."""
    by_line: dict[tuple[str, int], LineWeights] = defaultdict(dict)
    for stack, weight in lines.items():
        if weight > 0 and (site := stacks.site(stack)) != ABSENT:
            frame = stacks.leaf(site)
            sites = by_line[frame.file, frame.line]
            sites[site] = sites.get(site, 0) + weight
    ranked = sorted(by_line.values(), key=lambda sites: -sum(sites.values()))[:MOST_LINES]
    chosen = [
        max(sites, key=sites.__getitem__)
        for sites in ranked
        if sum(sites.values()) >= LEAST_SHARE_OF_HEAVIEST * sum(ranked[0].values())
    ]
    result = [_place(stacks.leaf(site), "time") for site in chosen]
    named = {(place.file, place.line) for place in result}
    for frame in stacks.walk(chosen[0]) if chosen else []:
        if frame.origin == "user" and (frame.file, frame.line) not in named:
            return [*result, _place(frame, "caller")]
    return result


def setting(stacks: Stacks, stack: int) -> list[Place]:
    """The line that made a choice, and the user's own line if that was a library's."""
    frames = [frame for frame in stacks.walk(stack) if frame.is_worth_naming]
    while frames[1:] and frames[0].origin != "user" and "*args" in (frames[0].code or ""):
        del frames[0]  # A trainer's wrapper only hands the arguments on.
    own = [frame for frame in frames[1:] if frame.origin == "user"]
    result = [_place(frame, "setting") for frame in frames[:1]]
    return result + [_place(frame, "caller") for frame in own[:1] if frames[0].origin != "user"]


def script_of(stacks: Stacks, training: list[int]) -> str:
    """The outermost of the user's files on the way to training, or nothing."""
    own = [each.file for stack in training for each in stacks.walk(stack) if each.origin == "user"]
    return own[-1] if own else ""


def is_library_loop(stacks: Stacks, training: list[int]) -> bool:
    """Whether a library wrote the innermost function that leads to both passes."""
    is_library = False
    for frames in zip(*([*stacks.walk(each)][::-1] for each in training), strict=False):
        if len({(each.file, each.function) for each in frames}) > 1:
            break
        if frames[0].is_worth_naming:
            is_library = frames[0].origin == "library"
    return is_library


def at(places: list[Place]) -> str:
    """Such as ' at train.py:58', for use in a sentence."""
    return f" at {PurePath(places[0].file).name}:{places[0].line}" if places else ""
