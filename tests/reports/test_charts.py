"""What the pages' charts show, in a real browser."""

import itertools
import re

import pytest
from planted import RECORDINGS
from traces import Trace
from tune.made_up_job import Learner
from tune.test_recipes import tuned

from reports.test_pages import browser, page_of, shown_range, visit  # noqa: F401
from whyidle import api, readers
from whyidle.diagnose.detail import detail_of
from whyidle.diagnose.examine import examine
from whyidle.model.detail import Dip
from whyidle.reports import html

# ruff: noqa: F811
SIMULATED = RECORDINGS.with_name("fixtures") / "simulated_gpu.whyidle"


def legend(chart):
    chart.page.evaluate("new Promise(requestAnimationFrame)")
    rows = (each.all_inner_texts() for each in map(chart.locator, (".u-label", ".u-value")))
    return dict(zip(*rows, strict=True))


@pytest.fixture
def tuning_page(shell, visit):
    _, tuning = tuned(Learner(4000))
    (shell.folder / "report.html").write_bytes(html.render(tuning, lambda: None))
    return visit(), tuning


def test_each_batch_size_shows_its_own_values_and_whether_it_was_checked(tuning_page):
    page, tuning = tuning_page
    chart, kinds = page.locator("#curve .uplot"), {}
    chart.scroll_into_view_if_needed()
    sizes = [each.batch_size for each in tuning.batch_curve.points]
    for point, (size, following) in zip(
        tuning.batch_curve.points, itertools.pairwise(sizes), strict=False
    ):
        left, right = chart.evaluate(
            "(root, sizes) => sizes.map((n) => root.chart.valToPos(n, 'x'))", [size, following]
        )
        chart.locator(".u-over").hover(position={"x": left + 0.4 * (right - left), "y": 30})
        shown = {name: text for name, text in legend(chart).items() if text}
        rate = float(shown.pop("samples a second").replace(",", ""))
        assert rate == pytest.approx(point.samples_per_s, rel=0.01)
        (kinds[point.fix],) = shown.keys() - {"batch size"}
    assert kinds[tuning.batch_curve.recommended] == "chosen"
    assert {"learns less", "loss not checked", "same loss"} <= {*kinds.values()}


def test_a_tuning_has_one_baseline_and_one_gain(tuning_page):
    page, tuning = tuning_page
    rates = {each.fix: each.samples_per_s for each in tuning.batch_curve.points}
    assert rates["batch_size=8"] == tuning.throughput.samples_per_s
    gain = rates[tuning.batch_curve.recommended] / rates["batch_size=8"]
    assert gain == pytest.approx(tuning.best.speedup)
    assert f"{gain:.2f}×" in page.locator(".trial").nth(1).inner_text()
    assert f"{gain:.1f}×" in page.inner_text("h1")
    # The verdict is after equal samples, so the curves must end together.
    ends = page.evaluate("data.losses.map((each) => each.samples.at(-1))")
    assert max(ends) < 1.1 * min(ends) and "samples" in legend(page.locator("#losses .uplot"))


def test_profiled_steps_are_a_gap_and_stalls_lie_on_the_line(shell, visit):
    page, _ = page_of(shell, visit, RECORDINGS / "checkpoint_stall.whyidle")
    times, steps, stalls = page.locator("#run .uplot").first.evaluate(
        "(root) => root.chart.data.map((row) => [...row].map((n) => (n === undefined ? -1 : n)))"
    )
    ((begin_s, end_s),) = page.evaluate("data.detail.profiled_s")
    assert [n for at, n in zip(times, steps, strict=True) if begin_s < at <= end_s] == [None]
    marked = [(a, b) for a, b in zip(steps, stalls, strict=True) if b not in (-1, None)]
    assert marked and all(a == pytest.approx(b, abs=0.01) for a, b in marked)


def test_the_late_rank_stands_out_and_the_step_time_is_a_ranks(shell, visit):
    for rank, python_us in enumerate((1000, 1000, 5000)):

        def step(trace, us=python_us):
            trace.python(us)
            trace.launch(2000)
            trace.launch(5100 - us, "ncclKernel_AllReduce")
            trace.sync()

        (shell.folder / f"rank{rank}.json").write_bytes(Trace(rank=rank).steps(step).json())
    page, _ = page_of(shell, visit, *sorted(shell.folder.glob("rank*.json")))
    assert page.inner_text("#ranks .late th").startswith("rank 2")
    waits = [each.bounding_box()["width"] for each in page.locator("#ranks .communication").all()]
    assert waits[0] > 10 * waits[2]
    assert float(re.search(r"a CPU twice as fast ([\d.]+)×", page.inner_text("body"))[1]) > 1.35
    step_ms = re.search(r"([\d.]+) ms a step", page.inner_text("header"))[1]
    assert f"{step_ms} ms" in page.inner_text("#ranks")


def test_gpu_readings_span_all_percentages_name_their_dips_and_share_a_cursor(shell, visit):
    recording = readers.read_file(SIMULATED)
    report = api.diagnose(recording)
    detail = detail_of(recording, examine(recording), report)
    detail.dips = [Dip(detail.gpu_percent.at_s[0], 3, "evaluation")]
    (shell.folder / "report.html").write_bytes(html.render(report, lambda: detail))
    page = visit()
    steps, gpu = (page.locator("#run .uplot", has_text=each) for each in ("step, ms", "GPU busy"))
    assert gpu.evaluate("({chart}) => [chart.scales.y.min, chart.scales.y.max]") == [0, 100]
    gpu.press("ArrowRight")
    assert legend(gpu)["dip: evaluation"] == "3" and "Start-up is shaded" in page.inner_text("body")
    for _ in range(3):
        gpu.press("ArrowRight")
    one, other = (each.evaluate("({chart}) => chart.cursor.left") for each in (steps, gpu))
    assert one == pytest.approx(other, abs=1) and one > 0


def test_the_timeline_has_whole_steps_and_keeps_its_choice_and_its_keys(shell, visit):
    page, _ = page_of(shell, visit, SIMULATED)
    timeline = page.evaluate("data.detail.timelines[0]")
    steps = readers.read_file(SIMULATED).processes[0].run.steps
    lengths_us = (steps.end_ns - steps.start_ns)[timeline["first_step"] - 1 :] / 1e3
    drawn_us = [b - a for a, b in itertools.pairwise(timeline["step_edges_us"])]
    assert drawn_us == pytest.approx(lengths_us[: len(drawn_us)].tolist(), abs=0.2)
    page.click("#next-gap")
    for _ in range(5):
        page.keyboard.press("+")  # The button has the focus.
        start, end = shown_range(page)
    assert end - start == pytest.approx(timeline["step_edges_us"][-1] / 32, rel=0.02)
    assert start <= float(page.get_attribute("#timeline", "data-chosen")) <= end


def test_a_page_without_modules_says_why(shell, visit):
    (shell.folder / "trace.json").write_bytes(Trace().steps(lambda t: t.launch(2000)).json())
    page, _ = page_of(shell, visit, "trace.json")
    assert "need a live run" in page.inner_text("#no-modules")


def test_closed_sections_are_printed(shell, visit):
    page, _ = page_of(shell, visit, RECORDINGS / "slow_input.whyidle")
    closed = "document.querySelectorAll('details:not([open])').length"
    page.evaluate(f"addEventListener('beforeprint', () => (window.closedInPrint = {closed}))")
    before = page.evaluate(closed)
    page.pdf()
    assert page.evaluate("closedInPrint") == 0 < before == page.evaluate(closed)
