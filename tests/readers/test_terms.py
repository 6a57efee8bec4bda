"""What goes with a batch size, read from a job's source and from its variables as it runs.

A number that a recipe for eight times the batch must change is written <<now|then>>.
"""

import contextlib
import re
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch

from whyidle.fixes.number_edits import edited_sources
from whyidle.fixes.recipe import Recipe
from whyidle.model.plan import Setup
from whyidle.model.recording import Settings
from whyidle.model.stacks import Frame, Stacks
from whyidle.model.trial import BlockResult, FrameValues, Totals, TrainingLoader
from whyidle.probe.core import variables
from whyidle.readers.terms import TermsReader

START = """
import argparse, itertools, math, time, torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
model, rows = torch.nn.Linear(1, 1), torch.zeros(400, 1)
"""
USUAL = """
loader = DataLoader(rows, batch_size=<<4|32>>)
optimizer = torch.optim.SGD(model.parameters(), lr=<<0.01|0.08>>)
"""
EIGHT_TIMES = Setup({"batch_size": "32", "lr_scale": "8"}, update_ratio=8)
MARKED = re.compile(r"<<(.*?)\|(.*?)>>")


class Enough(BaseException):
    pass


def terms_of(file, monkeypatch, flags=(), passes=1, edited=None):
    """Runs the script, whose `update()` stands for the end of a step."""
    source, stacks, readings, calls = file.read_text(), Stacks(), [], [0]
    line = next(n for n, each in enumerate(source.split("\n"), 1) if "DataLoader(" in each)
    stack = stacks.add([Frame(str(file), line, "<module>", "user")])
    run = SimpleNamespace(
        settings=Settings(optimizer="Adam" if "Adam" in source else "SGD"),
        training_stacks=[stack],
        loaders=[SimpleNamespace(built_at=stack)],
    )
    reader = TermsReader(run, stacks)

    def update():
        calls[0] += 1
        if calls[0] in (5, 7, 9):
            result = BlockResult(1, 1, calls[0], 1, Totals(), Totals(), False, [])
            result.frames = [FrameValues(**each) for each in variables.read(reader.wanted)]
            result.loader = TrainingLoader(0, False, 4, 400, epoch_batches=100)
            result.given_flags, result.batches_per_step = variables.given_flags(), passes
            result.scheduler_steps = getattr(names.get("scheduler"), "last_epoch", 0)
            readings.append(result)
        if calls[0] == 9:
            raise Enough

    monkeypatch.setattr(sys, "argv", [str(file), *flags])
    monkeypatch.syspath_prepend(file.parent)
    names = {"update": update, "torch": torch}
    with contextlib.suppress(Enough):
        exec(compile(source, str(file), "exec"), names)
    return reader.read(readings, None, edited)


def written(folder, *parts, name="job.py"):
    marked = "".join(map(textwrap.dedent, parts))
    (file := folder / name).write_text(MARKED.sub(r"\1", marked))
    return file, MARKED.sub(r"\2", marked)


CASES = {
    "epochs, with a mean that is printed": (
        ("epochs", 300),
        USUAL,
        """
        total = 0
        for epoch in range(3):
            for i, batch in enumerate(loader):
                update()
                if i % <<80|10>> == <<79|9>>:
                    print(total / <<80|10>>)
        for i, batch in enumerate(rows):
            if i >= 50:
                break
        """,
    ),
    "a scheduler for each epoch": (
        ("epochs", 1600),
        USUAL,
        """
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 16, eta_min=<<0.001|0.008>>)
        for epoch in range(1, 17):
            for batch in loader:
                update()
            scheduler.step()
        """,
    ),
    "a schedule that follows the loader, after a warm-up that does not": (
        ("epochs", 200),
        USUAL,
        """
        EPOCHS, WARM = 2, <<40|5>>
        total = EPOCHS * len(loader)
        scheduler = lr_scheduler.LambdaLR(
            optimizer, lambda n: min(n / WARM, (total - n) / (total - WARM))
        )
        for epoch in range(EPOCHS):
            for batch in loader:
                optimizer.step()
                scheduler.step()
                update()
        """,
    ),
    "updates in a range, with rates set by hand": (
        ("updates", 12000),
        """
        peak, floor, steps = <<0.001|0.008>>, <<0.0001|0.0008>>, <<12000|1500>>
        warm = steps // 20
        def rate_at(it):
            if it < warm:
                return peak * it / warm
            return floor + (peak - floor) * (1 + math.cos(math.pi * it / steps)) / 2
        batches = itertools.cycle(DataLoader(rows, <<4|32>>))
        optimizer = torch.optim.Adam(model.parameters(), peak)
        for step in range(steps):
            for group in optimizer.param_groups:
                group["lr"] = rate_at(step)
            update()
            if (step + 1) % <<800|100>> == 0:
                print(step * 4 / (time.time() + 1))
        """,
    ),
    "a limit that ends the epochs": (
        ("updates", 250),
        USUAL,
        """
        config = {"most": <<250|31>>, "width": 250}
        def train(epochs):
            done = 0
            for _ in range(epochs):
                for batch in loader:
                    update()
                    done += 1
                    if done >= config["most"]:
                        return
        train(1000)
        """,
    ),
    "a fixed number of batches in each epoch": (
        ("updates", 160),
        USUAL,
        """
        for epoch in range(2):
            for batch in itertools.islice(loader, <<80|10>>):
                update()
        """,
    ),
    "updates that follow the batch size": (
        ("epochs", 1000),
        """
        size = <<4|32>>
        loader = DataLoader(rows, batch_size=size)
        optimizer = torch.optim.Adam(model.parameters()<<|, lr=0.008>>)
        for step in range(4000 // size):
            update()
        """,
    ),
    "groups, and a rate that the job scales itself": (
        ("epochs", 100),
        """
        size, base = <<4|32>>, 0.001
        rate = base * size
        groups = [{"params": [model.weight], "lr": rate * 10}, {"params": [model.bias]}]
        optimizer = torch.optim.SGD(groups, rate)
        loader = DataLoader(rows, size)
        for batch in loader:
            update()
        """,
    ),
    "settings in classes": (
        ("updates", 4000),
        """
        class Options:
            rate: float = <<0.01|0.08>>
            size = <<4|32>>
        class Loop:
            def __init__(self, options, steps=99):
                self.steps, self.done = steps, 0
                self.loader = DataLoader(rows, batch_size=options.size)
                self.optimizer = torch.optim.SGD(model.parameters(), options.rate)
            def run(self):
                while self.done < self.steps:
                    update()
                    self.done += 1
        Loop(Options(), steps=<<4000|500>>).run()
        """,
    ),
    "the clock": (
        ("time", None),
        USUAL,
        """
        until = time.time() + 60
        while time.time() < until:
            for batch in loader:
                update()
        """,
    ),
    "a limit in a variable": (
        ("updates", 800),
        USUAL,
        """
        step = 0
        for epoch in range(99):
            for batch in loader:
                update()
                step += 1
                is_done = step == <<800|100>>
                if is_done:
                    break
        """,
    ),
    "a limit that another object knows": (
        (None, 9900),
        USUAL,
        """
        step, ends = 0, {800}
        for epoch in range(99):
            for batch in loader:
                update()
                step += 1
                if ends.issuperset([step]):
                    break
        """,
    ),
    "an end that cannot be read": (
        (None, None),
        USUAL,
        """
        def batches():
            yield from itertools.islice(itertools.cycle(loader), 5000)
        for batch in batches():
            update()
        """,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_recipe_changes_just_the_numbers_that_go_with_the_batch(tmp_path, monkeypatch, case):
    length, *parts = case
    file, wanted = written(tmp_path, START, *parts)
    terms = terms_of(file, monkeypatch)
    assert (terms.length.counted_in, terms.length.steps) == length
    recipe = Recipe(EIGHT_TIMES, terms)
    assert terms.can_shorten and recipe.is_whole_in_source
    assert edited_sources(recipe.applied().own_terms.edits) == {str(file): wanted}


FLAGS = """
    parser = argparse.ArgumentParser()
    parser.add_argument("-b", "--batch", type=int, default=4)
    parser.add_argument("--rate", type=float, default=0.01)
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()
    loader = DataLoader(rows, batch_size=args.batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.rate)
    for _ in range(args.steps):
        update()
"""


def test_a_flag_that_was_given_is_given_again_and_rules_out_a_patch(tmp_path, monkeypatch):
    file, _ = written(tmp_path, START, FLAGS)
    recipe = Recipe(EIGHT_TIMES, terms_of(file, monkeypatch, ["--steps=1600", "-b", "4"]))
    assert recipe.applied().fill(["job"]) == ["job", "--batch", "32", "--steps", "200"]
    assert recipe.flag_edits()[0].advice == "Add --batch 32 --rate 0.08 --steps 200 to the command."
    assert not recipe.is_whole_in_source


def test_the_length_of_a_start_with_a_recipe_is_read_from_its_edited_source(tmp_path, monkeypatch):
    file, edited = written(tmp_path, START, USUAL, "for _ in range(<<800|100>>):\n    update()")
    assert terms_of(file, monkeypatch, edited={str(file): edited}).length.steps == 100


def test_a_count_from_outside_the_source_cannot_be_shortened(tmp_path, monkeypatch):
    loop = 'steps = int("8000")\nfor step in range(steps):\n    update()'
    terms = terms_of(written(tmp_path, START, USUAL, loop)[0], monkeypatch)
    assert (terms.length.counted_in, terms.length.steps) == ("updates", 8000)
    assert not terms.can_shorten


def test_settings_in_another_module_are_found(tmp_path, monkeypatch):
    settings, wanted = written(tmp_path, "SIZE = <<4|32>>\nRATE = <<0.1|0.8>>\n", name="knobs.py")
    job = """
        import knobs
        from knobs import RATE
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        for batch in DataLoader(rows, knobs.SIZE):
            update()
    """
    recipe = Recipe(EIGHT_TIMES, terms_of(written(tmp_path, START, job)[0], monkeypatch))
    assert edited_sources(recipe.applied().own_terms.edits) == {str(settings): wanted}


@pytest.mark.parametrize("divisor", ["every", "4"])
def test_less_accumulation_keeps_the_updates(tmp_path, monkeypatch, divisor):
    job = f"""
        every = <<4|1>>
        loader = DataLoader(rows, batch_size=<<4|16>>)
        for i, batch in enumerate(loader):
            loss = batch.sum() / {divisor}
            if (i + 1) % every == 0:
                update()
            if i % <<40|10>> == 0:
                print(loss)
    """
    file, wanted = written(tmp_path, START, job)
    terms = terms_of(file, monkeypatch, passes=4)
    if divisor == "4":  # The gradients would shrink to a quarter.
        assert not terms.accumulation
        return
    applied = Recipe(Setup({"accumulation": "1"}), terms).applied()
    assert edited_sources(applied.own_terms.edits) == {str(file): wanted} and not applied.switches
