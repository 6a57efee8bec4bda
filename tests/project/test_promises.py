"""What a release has promised. These files only ever gain entries."""

import inspect
import json
import typing
from pathlib import Path

import msgspec
import pytest
import typer

import whyidle
from whyidle import feed
from whyidle.cli.app import app
from whyidle.fixes import setup
from whyidle.model.checkup import Checkup
from whyidle.model.comparison import Comparison
from whyidle.model.tuning import AutoRun, Tuning

FIXTURES = Path(__file__).parents[1] / "fixtures"


def keys_of(kind, prefix, seen=()):
    for inner in typing.get_args(kind):
        yield from keys_of(inner, prefix, seen)
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind not in seen:
        for field in msgspec.structs.fields(kind):
            yield f"{prefix}.{field.encode_name}"
            yield from keys_of(field.type, f"{prefix}.{field.encode_name}", (*seen, kind))


def calls_of(name, value):
    yield name
    if inspect.isclass(value) and not issubclass(value, msgspec.Struct | Exception):
        for member, each in vars(value).items():
            if not member.startswith("_"):
                yield from calls_of(
                    f"{name}.{member}", getattr(value, member) if callable(each) else each
                )
    if callable(value) and value not in (whyidle.Report, whyidle.Run, whyidle.InputError):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            position = "" if each.kind == each.KEYWORD_ONLY else f"{place}: "
            default = (
                ""
                if each.default is each.empty
                else f"={getattr(each.default, '__name__', each.default)}"
            )
            yield f"{name}({position}{each.name}{default})"


def surface():
    for name, kind in (
        ("report", whyidle.Report),
        ("tune", Tuning),
        ("auto", AutoRun),
        ("compare", Comparison),
        ("check", Checkup),
    ):
        shared = (
            set(keys_of(whyidle.Report, name))
            if issubclass(kind, whyidle.Report) and name != "report"
            else ()
        )
        yield from (
            key
            for key in keys_of(kind, name, () if name == "report" else (whyidle.Report,))
            if key not in shared
        )
    for module in (whyidle, feed):
        for name in module.__all__:
            yield from calls_of(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"whyidle {name} {flag}" for each in command.params for flag in each.opts)


def test_keys_flags_and_the_public_api_are_all_still_there():
    promised, now = set((FIXTURES / "promised.txt").read_text().splitlines()), set(surface())
    assert promised - now == set()
    assert now - promised == set(), "Add these to promised.txt, if they are meant for good."


@pytest.mark.parametrize(
    ("name", "steps", "code"),
    [("format1_torch", 40, "math.sin"), ("format1_jax", 40, "time.sleep")],
)
def test_a_recording_in_format_1_opens_whole(name, steps, code):
    report = whyidle.explain(FIXTURES / f"{name}.whyidle")
    assert (report.verdict, report.throughput.steps) == ("slow-input", steps)
    assert code in report.findings[0].where[0].code
    assert report.devices[0].ledger.causes_ms["compute"] > 0 and report.host.usable_cores == 2
    assert json.loads(msgspec.json.encode(report))["schema"] == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_trainer_and_an_attached_job_open_whole_in_each_format(version):
    fitted = whyidle.explain(FIXTURES / f"format{version}_keras.whyidle")
    assert "callbacks" in fitted.findings[0].message  # Said only of a known trainer.
    attached = whyidle.explain(FIXTURES / f"format{version}_attached.whyidle")
    assert attached.sampled and attached.verdict == "slow-input"


def test_a_setup_in_format_1_opens_whole():
    loaded = setup.load(FIXTURES / "format1.toml")
    assert (loaded.fixes, loaded.flags) == ({"workers": "4", "bucket": "true"}, {"batch": "64"})
    assert (loaded.loader.dataset, loaded.loader.shuffled) == ("Photos", True)


def test_a_setup_in_format_2_opens_whole():
    loaded = setup.load(FIXTURES / "format2.toml")
    assert loaded.switches == {"fused_optimizer": "true"} and loaded.fixes["lr_scale"] == "32"
    assert sorted(each.value for each in loaded.own_terms.edits) == [0.128, 25, 125, 256, 500]
