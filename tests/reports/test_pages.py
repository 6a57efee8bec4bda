"""The HTML and Markdown reports. The first are opened in a real browser."""

import json
import re
import shutil
import sys
import zlib
from html.parser import HTMLParser

import msgspec
import pytest
from markdown_it import MarkdownIt
from planted import BY_HAND, RECORDINGS
from playwright.sync_api import sync_playwright
from traces import Trace, explained

from whyidle import api
from whyidle.model.tuning import Trial, Tuning
from whyidle.reports import html

HOSTILE = (
    "</script><img src=x onerror=alert(1)> ```[a](http://x.test) **b** [red]c[/] \x1b[2J {{7*7}}"
)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, shell):
    """Opens report.html. The page may log no error, and ask for nothing else."""
    page, trouble = browser.new_page(viewport={"width": 1000, "height": 900}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    page.on(
        "request",
        lambda request: request.url.endswith("report.html") or trouble.append(request.url),
    )

    def opened():
        path = shell.folder / "report.html"
        assert path.stat().st_size < 3e6
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert trouble == []


def shown_range(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    return [float(each) for each in page.get_attribute("#timeline", "data-range").split()]


def shown_us(page):
    start, end = shown_range(page)
    return end - start


def longest_gap(page):
    """Zooms in by mouse and by keyboard, and gives what the longest gap leads to."""
    whole_us = shown_us(page)
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline .u-over").bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 20, steps=4)
    page.mouse.up()
    assert shown_us(page) == pytest.approx(whole_us / 2, rel=0.05)
    page.press("#timeline", "+")
    assert shown_us(page) == pytest.approx(whole_us / 4, rel=0.05)
    page.press("#timeline", "0")
    shown_us(page)
    page.press("#timeline", "n")
    text = page.inner_text("#chosen")
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.wait_for_timeout(200)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    return text


def test_a_watched_run(shell, visit):
    shell.whyidle("explain", RECORDINGS / "slow_input.whyidle", "-o", "report.html")
    page = visit()
    assert "waiting for data" in page.inner_text("h1")
    assert page.locator("#run canvas").count() == 2
    assert "math.sin" in longest_gap(page)


def test_a_corpus_trace(shell, visit, corpus):
    path = corpus / "kineto/resnet18_mi300x_no_memory_pool_stacks.pt.trace.json.gz"
    shell.whyidle("explain", path, "-o", "report.html")
    page = visit()
    assert "GPU: allocator" in (gap := longest_gap(page)) and ".py:" in gap


def test_the_largest_corpus_trace_has_its_ranks_side_by_side(shell, visit, corpus):
    path = corpus / "kineto/training_4ranks_merged_in_one_file_rocm.pt.trace.json.gz"
    shell.whyidle("explain", path, "-o", "report.html")
    assert visit().locator("#ranks th").count() == 4


@pytest.mark.slow
def test_a_tuning(shell, visit):
    job = shell.write(
        """
        import sys, time, torch
        model = torch.nn.Linear(8, 1)
        def next_batch():
            time.sleep(0.01)
            return torch.randn(int(sys.argv[1]), 8)
        for _ in range(30):
            model.zero_grad()
            model(next_batch()).square().mean().backward()
            model.bias.data -= 0.01 * model.bias.grad
        """
    )
    flags = ["--vary", "batch=8,4", "--save", "tuned", "-o", "report.html", "-o", "report.md"]
    outcome = shell.whyidle("tune", *flags, "--", sys.executable, job, "{batch}")
    assert outcome.code == 0, outcome.stderr
    page = visit()
    assert "batch=4" in page.locator(".trial").nth(1).inner_text()
    assert [page.locator(f"{chart} canvas").count() for chart in ("#curve", "#losses")] == [1, 1]
    assert "time.sleep" in longest_gap(page)
    assert "batch=4" in (shell.folder / "report.md").read_text()


def hostile_trace(shell, file):
    trace = Trace({"id": 0, "name": HOSTILE})
    for _ in range(8):
        trace.add("python_function", f"{file}(1): {HOSTILE}", trace.now, 4010)
        trace.python(3000)
        trace.launch(1000, HOSTILE)
        trace.sync()
    (shell.folder / "trace.json").write_bytes(trace.json())
    outputs = ["-o", "report.html", "-o", "report.md", "-o", "report.json"]
    return shell.whyidle("explain", "trace.json", *outputs)


def test_text_stays_text_in_every_format(shell, visit):
    outcome = hostile_trace(shell, "a<b>.py")
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert shown in outcome.stdout and outcome.report["devices"][0]["name"] == HOSTILE
    page = visit()
    assert shown in page.inner_text("header") and "onerror" in longest_gap(page)
    assert page.locator("img, a, .place b").count() == 0
    markdown, tags = (shell.folder / "report.md").read_text(), set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(MarkdownIt().render(markdown))
    assert tags == {"p", "strong", "pre", "code"} and "onerror" in markdown
    assert all("\x1b" not in path.read_text() for path in shell.folder.glob("report.*"))


def test_a_trace_cannot_have_a_local_file_quoted(shell):
    outcome = hostile_trace(shell, shell.write("private = 'never shown'"))
    assert outcome.report["findings"][0]["where"][0]["file"].endswith("job.py")
    assert all("never shown" not in path.read_text() for path in shell.folder.glob("report.*"))


def test_markdown_tells_nothing_of_who_ran_it(shell):
    home = shell.folder / "home/quimby/work"
    home.mkdir(parents=True)
    job = shell.write(
        """
        import time, torch
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def next_batch(**_):
            return torch.randn(4, 8)
        for _ in range(30):
            x = next_batch(a=time.sleep(0.02), api_key="hunter2", at="/home/quimby/d", by="quimby")
            model(x).sum().backward()
            optimizer.step()
        """,
        name="home/quimby/work/job.py",
    )
    shell.env["USER"] = shell.env["LOGNAME"] = "quimby"
    outcome = shell.python(job, "--token", "hunter3", "hf_positional", flags=["-o", "report.md"])
    markdown = (shell.folder / "report.md").read_text()
    assert "quimby" in json.dumps(outcome.report)
    assert (
        "job.py:8" in markdown
        and "framework: torch" in markdown
        and "slow-input: share" in markdown
    )
    assert not [word for word in ("quimby", "hunter", "hf_", str(shell.folder)) if word in markdown]


def page_of(shell, visit, *paths):
    outcome = shell.whyidle("explain", *paths, "-o", "report.html", "-o", "report.json")
    assert outcome.code == 0, outcome.stderr
    return visit(), outcome


def point_at(page, us, lane):
    page.locator("#timeline").scroll_into_view_if_needed()
    box, (start, end) = page.locator("#timeline .u-over").bounding_box(), shown_range(page)
    page.mouse.move(
        box["x"] + box["width"] * (us - start) / (end - start), box["y"] + 46 * lane + 20
    )
    return page.inner_text("#chosen")


def late_rank(shell):
    for rank, python_us in enumerate((1000, 1000, 5000)):
        trace = Trace(rank=rank)
        trace.steps(lambda t, us=python_us: (t.python(us), t.launch(2000, f"of {us}"), t.sync()))
        (shell.folder / f"rank{rank}.json").write_bytes(trace.json())
    return sorted(shell.folder.glob("rank*.json"))


def test_headline_bars_and_timeline_are_of_one_rank(shell, visit, corpus):
    page, outcome = page_of(shell, visit, corpus / "kineto/dlrm_v100_8ranks")
    device = outcome.report["devices"][outcome.report["shown_device"]]
    rank, ledger = device["rank"], device["ledger"]
    assert f"Rank {rank}" in page.inner_text("h1") and f"Rank {rank}" in page.inner_text("#caption")
    assert page.input_value("#device").startswith(f"rank {rank},")
    expected_ms = ledger["causes_ms"]["compute"] / ledger["steps"]
    for text in (page.inner_text("#ledger"), outcome.stdout.partition(f"Rank {rank}: ")[2]):
        shown_ms = re.search(r"compute.*?([\d.]+) ms", text, re.S)[1]
        assert float(shown_ms) == pytest.approx(expected_ms, abs=0.051)


def test_each_rank_has_a_timeline(shell, visit):
    page, _ = page_of(shell, visit, *late_rank(shell))
    assert page.locator("#ranks .bar").count() == 3
    for rank, python_us in ((0, 1000), (2, 5000)):
        page.select_option("#device", f"rank {rank}, cuda:0")
        assert f"of {python_us}" in point_at(page, python_us + 1000, lane=1)
        assert page.locator("#timeline canvas").count() == 1


def test_the_keyboard_alone_reaches_a_step_and_its_gap(shell, visit):
    page, _ = page_of(shell, visit, RECORDINGS / "slow_input.whyidle")
    while page.evaluate("document.activeElement.id") != "timeline":
        page.keyboard.press("Tab")

    def after(keys):
        for key in keys:
            page.keyboard.press(key)
            shown_us(page)
        return page.inner_text("#chosen")

    longest = after("n")
    assert after("n") != longest and after("0n") == longest
    first = int(re.match(r"Step (\d+):", after("]"))[1])
    for step in (first + 1, first + 2):
        assert after("]").startswith(f"Step {step}:")
        assert re.match(rf"Step {step} · CPU: input", after("n"))


def test_the_host_lane_names_the_operator_at_that_time(shell, visit):
    def step(trace):
        trace.launch(500)
        for name in ("aten::first", "aten::second", "aten::third"):
            trace.host(name, 1000)

    (shell.folder / "trace.json").write_bytes(Trace().steps(step, 4).json())
    page, _ = page_of(shell, visit, "trace.json")
    seen = [re.search(r"aten::\w+", point_at(page, us, lane=0))[0] for us in (600, 1500, 2400)]
    assert seen == ["aten::first", "aten::second", "aten::third"]


def test_a_stall_tells_its_cause_and_its_length(shell, visit):
    source = """
        import gc, time
        gc.callbacks.append(lambda phase, _: phase == "start" and is_forced and time.sleep(0.03))
        is_forced = False
        for number in range(640):
            is_forced = number % 8 == 7
            is_forced and gc.collect(0)
            is_forced = False
            step()
        """
    shell.script(BY_HAND, source, flags=["-o", "report.html"])
    page = visit()
    stalls = page.evaluate("data.detail.stalls")
    collections = [each for each in stalls if each["cause"] == "gc"]
    assert len(collections) > 60 and "so they are not here" in page.inner_text("body")
    chart, longest = page.locator("#run .uplot").first, max(collections, key=lambda n: n["ms"])
    x, y = chart.evaluate("(root, place) => root.dotOf(place)", stalls.index(longest))
    chart.locator(".u-over").hover(position={"x": x, "y": max(y, 1)})
    step, ms = re.match(
        r"Step (\d+), .* took ([\d.]+) ms.* mostly gc", page.inner_text("#stall")
    ).groups()
    assert int(step) == longest["step"] and float(ms) == pytest.approx(longest["ms"], rel=0.01)


def test_a_tuning_opens_with_the_baseline_and_the_best_allowed(shell, visit):
    plain = explained(RECORDINGS / "slow_input.whyidle")
    trials = [
        Trial(fixes=[fix], risk=risk, outcome="faster", speedup=speedup, learns_as_well=learns)
        for fix, risk, speedup, learns in (
            ("batch_size=512", "optimisation", 9.0, False),
            ("workers=2", "exact", 1.5, None),
            ("workers=4", "exact", 3.0, None),
        )
    ]
    trials[0].loss, trials[0].plain_loss, trials[0].reason = 1.94, 1.58, "loss 1.94 against 1.58"
    rest = {"best_by_risk": {}, "batch_curve": None, "edits": [], "rewrites": [], "protection": ""}
    rest |= {"unit": "samples", "elapsed_s": 1, "trials": trials, "best": trials[2]}
    tuning = Tuning(**msgspec.structs.asdict(plain), **rest)
    (shell.folder / "report.html").write_bytes(html.render(tuning, lambda: None))
    baseline, best, _, last = visit().locator(".trial").all_inner_texts()
    assert baseline.startswith("Baseline") and best.startswith("Best workers=4")
    assert "exact: the same batches" in best
    assert last.startswith("batch_size=512") and "rejected: loss 1.94" in last


def test_each_of_several_jobs_names_its_file(shell, visit):
    names = ["slow_input.whyidle", "forced_gc.whyidle", "padding.whyidle"]
    for name in names:
        shutil.copy(RECORDINGS / name, shell.folder)
    page, _ = page_of(shell, visit, ".")
    shown = page.locator("header .file, #jobs .file").all_inner_texts()
    assert sorted(shown) == sorted(names)


def test_the_timeline_pans_by_touch(shell, visit):
    page, _ = page_of(shell, visit, RECORDINGS / "slow_input.whyidle")
    page.press("#timeline", "+")
    (start, end), box = shown_range(page), page.locator("#timeline .u-over").bounding_box()
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    for kind, share in (("Start", 0.7), *(("Move", n) for n in (0.6, 0.5, 0.4)), ("End", None)):
        points = [{"x": box["x"] + share * box["width"], "y": box["y"] + 20}] if share else []
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        shown_us(page)
    moved = [each + 0.3 * (end - start) for each in (start, end)]
    assert shown_range(page) == pytest.approx(moved, rel=0.03)


def test_the_bars_print(shell, visit):
    page, _ = page_of(shell, visit, RECORDINGS / "slow_input.whyidle")
    colour = page.eval_on_selector("#ledger .input", "bar => getComputedStyle(bar).backgroundColor")
    page.evaluate(
        "document.querySelectorAll('section:not(:has(#ledger))').forEach(n => n.remove())"
    )
    streams = re.findall(rb"FlateDecode.*?stream\n(.*?)\nendstream", page.pdf(), re.S)
    drawing = b"".join(map(zlib.decompress, streams))
    fills = re.findall(rb"([\d.]+) ([\d.]+) ([\d.]+) rg", drawing)
    wanted = [int(each) for each in re.findall(r"\d+", colour)]
    assert wanted in [[round(255 * float(each)) for each in fill] for fill in fills]


def test_our_terms_are_explained_beside_them(shell, visit):
    trace = Trace().steps(
        lambda t: [(t.launch(20, dispatch=60, latency=60), t.sync()) for _ in range(9)]
    )
    (shell.folder / "trace.json").write_bytes(trace.json())
    page, _ = page_of(shell, visit, "trace.json")
    assert re.search(r"queued\s+a kernel launched", page.inner_text("#ledger"))
    assert "dispatch: the CPU launching operators" in page.inner_text("#key")


def test_the_chart_of_gpu_readings(shell, visit):
    page, _ = page_of(shell, visit, RECORDINGS.with_name("fixtures") / "simulated_gpu.whyidle")
    readings = page.evaluate("data.detail.gpu_percent.values")
    chart = page.locator("#run .uplot", has_text="GPU busy")
    chart.locator(".u-over").hover(
        position={"x": chart.locator(".u-over").bounding_box()["width"] - 30, "y": 20}
    )
    page.evaluate("new Promise(requestAnimationFrame)")
    shown = float(chart.locator(".u-value").nth(1).inner_text())
    assert 0 < max(readings) < 100 and min(abs(shown - each) for each in readings) < 0.5


def test_a_comparison_shows_both_sides_by_name(shell, visit):
    before, after = (RECORDINGS / f"slow_input{n}.whyidle" for n in ("", ".fixed"))
    result = api.compare(before, after)
    result.names, result.lines[0].code = ("HEAD", HOSTILE), HOSTILE
    (shell.folder / "report.html").write_bytes(html.render(result, lambda: None))
    page, shown = visit(), HOSTILE.replace("\x1b", "\\x1b")
    assert page.locator(".sides h3").all_text_contents() == ["HEAD", shown]
    assert shown in page.text_content("#lines") and page.locator("img").count() == 0
    old, new = (n.bounding_box()["width"] for n in page.locator("#causes .input").all())
    assert old / new == pytest.approx(result.causes[0].before_ms / result.causes[0].after_ms, 0.3)
