"""The terminal report of check."""

from collections.abc import Iterator

from rich.text import Text

from whyidle.model.checkup import Checkup, Problem
from whyidle.probe.adapters import TITLES
from whyidle.reports.text import line, verbatim


def checkup_parts(checkup: Checkup) -> Iterator[Text]:
    yield line(checkup.summary, "bold")
    names = [device.name or device.id for device in checkup.devices]
    facts = [f"{names.count(name)} × {name}".removeprefix("1 × ") for name in dict.fromkeys(names)]
    facts += [f"driver {checkup.driver_version}"] * bool(checkup.driver_version)
    facts += [f"CUDA up to {checkup.cuda_version}"] * bool(checkup.cuda_version)
    yield line(" · ".join([*facts, checkup.python]), "dim")
    if checkup.machine_problem:
        yield Text()
        yield from _problem(checkup.machine_problem, 0)
    yield Text()
    for each in checkup.frameworks:
        title = " ".join(filter(None, [TITLES[each.name], each.version]))
        if not each.installed:
            yield line(f"{title}: not installed", "dim")
        elif each.on_gpu:
            yield line(f"{title}: computes on {each.device}", "green")
        else:
            yield line(f"{title}: not on the GPU", "red")
        for problem in each.problems:
            yield from _problem(problem, 2)


def _problem(problem: Problem, indent: int) -> Iterator[Text]:
    yield line(problem.message, indent=indent)
    yield from (verbatim(" " * (indent + 2) + command, "cyan") for command in problem.commands)
