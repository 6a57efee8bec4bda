"""A recipe as a patch, and as a whyidle.toml that runs a job with other numbers."""

import linecache
import subprocess
import sys
from types import SimpleNamespace

import pytest

from whyidle.fixes import setup as setups
from whyidle.fixes.edits import edits_for
from whyidle.fixes.recipe import Recipe
from whyidle.model.errors import InputError
from whyidle.model.plan import Setup
from whyidle.model.recording import Settings
from whyidle.model.report import Place
from whyidle.model.terms import JobTerms, Span, Term

RECIPE = Setup({"batch_size": "32", "lr_scale": "8"}, update_ratio=8)
JOB = """\
import multiprocessing, sys
import knobs
é, SIZE = "é", 4
def show():
    is_in_place = __file__ == sys.path[0] + "/job.py"
    print(__name__, SIZE, knobs.STEPS, knobs.rate(), sys.argv[1:], is_in_place)
if __name__ == "__main__":
    show()
    sys.stdout.flush()
    multiprocessing.get_context("spawn").Process(target=show).start()
"""
KNOBS = "STEPS = 800\ndef rate():\n    return dict()\n"


@pytest.fixture
def terms(shell, monkeypatch):
    monkeypatch.chdir(shell.folder)
    job, knobs = str(shell.write(JOB)), str(shell.write(KNOBS, name="knobs.py"))
    return JobTerms(
        batch_size=[Term(4, Span(job, 3, 17, 18))],
        rates=[Term(0.001, Span(knobs, 3, 16, 16, "lr"))],
        update_counts=[Term(800, Span(knobs, 1, 8, 11)), Term(80, None, "--warm-up")],
        own_batch_size=4,
    )


@pytest.mark.cold
@pytest.mark.parametrize("arguments", [["-u", "job.py"], ["-m", "job"]])
def test_apply_runs_the_job_with_the_new_numbers_and_changes_no_file(shell, terms, arguments):
    (shell.folder / "whyidle.toml").write_bytes(setups.encode(Recipe(RECIPE, terms).applied()))
    shell.write("# A line above.\n" + JOB)
    plain = shell.execute(sys.executable, *arguments).stdout  # It leaves bytecode.
    outcome = shell.python(*arguments, flags=["--apply", "whyidle.toml"])
    assert outcome.stdout.splitlines() == [
        f"{name} 32 100 {{'lr': 0.008}} ['--warm-up', '10'] True"
        for name in ("__main__", "__mp_main__")
    ]
    assert shell.execute(sys.executable, *arguments).stdout == plain and " 4 800 {} " in plain


def test_apply_refuses_a_source_that_has_the_recipe_already(shell, terms):
    (shell.folder / "whyidle.toml").write_bytes(setups.encode(Recipe(RECIPE, terms).applied()))
    shell.write(KNOBS.replace("800", "100"), name="knobs.py")
    outcome = shell.python("job.py", flags=["--apply", "whyidle.toml"])
    assert (outcome.code, outcome.stdout) == (2, "") and "run without --apply" in outcome.stderr


@pytest.mark.parametrize(("old", "new"), [('"lr"', '"a=exec(1), b"'), ("0.008", '"exec(1)"')])
def test_a_file_can_put_no_code_into_the_job(shell, terms, old, new):
    text = setups.encode(Recipe(RECIPE, terms).applied()).decode()
    assert setups.load(shell.write(text, name="whyidle.toml")).own_terms
    with pytest.raises(InputError, match="Cannot apply"):
        setups.load(shell.write(text.replace(old, new), name="whyidle.toml"))


@pytest.mark.parametrize("missing", [None, "flag", "rate", "file"])
def test_a_patch_holds_the_whole_recipe_or_none_of_it(shell, terms, missing, tmp_path_factory):
    job = shell.write("loader = DataLoader(rows, 4)\n")
    linecache.clearcache()
    terms.batch_size, terms.rates = (
        [Term(4, Span(str(job), 1, 26, 27))],
        terms.rates * (missing != "rate"),
    )
    terms.update_counts = terms.update_counts[: 1 + (missing == "flag")]
    if missing == "file":
        (elsewhere := tmp_path_factory.mktemp("elsewhere") / "other.py").write_text(KNOBS)
        terms.update_counts = [Term(800, Span(str(elsewhere), 1, 8, 11))]
    run = SimpleNamespace(settings=Settings(), controls={}, loaders=[])
    setup, places = (
        RECIPE.plus(Setup({"workers": "2"})),
        {"workers": [Place(str(job), 1, None, "", "setting")]},
    )
    _, patch = edits_for(setup, [], places, run, str(job), terms)
    if patch:
        subprocess.run(["git", "apply"], input=patch.encode(), check=True)
    is_whole = missing is None
    assert ("rows, 32" in job.read_text()) == is_whole
    assert ("STEPS = 100" in (shell.folder / "knobs.py").read_text()) == is_whole
    assert "num_workers=2" in job.read_text() or missing == "file"
