"""The HTML and Markdown reports. The first are opened in a real browser."""

import json
import shutil
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from planted import RECORDINGS
from playwright.sync_api import sync_playwright
from traces import Trace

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


def shown_us(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    start, end = map(float, page.get_attribute("#timeline", "data-range").split())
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
    assert visit().locator("th", has_text="rank").count() == 4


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
    assert "batch=4" in page.inner_text(".trial")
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
    assert "hunter2" in json.dumps(outcome.report)
    assert (
        "job.py:8" in markdown
        and "framework: torch" in markdown
        and "slow-input: share" in markdown
    )
    assert not [word for word in ("quimby", "hunter", "hf_", str(shell.folder)) if word in markdown]
