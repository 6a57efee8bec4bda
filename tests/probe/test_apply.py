"""Each fix takes effect inside an unmodified job, says so, and leaves no trace in its files."""

import json
import sys

import pytest
from planted import TINY

from whyidle.fixes import setup as setups
from whyidle.model.plan import LoaderIdentity


@pytest.mark.cold
def test_loader_and_tidying_fixes(shell):
    fixes = "workers=1 prefetch=3 persistent_workers=true batch_size=8 gc=rare empty_cache=rare"
    outcome = shell.applying(
        f"{fixes} threads=2 debug=off fused_optimizer=true",
        "from gc import collect",
        TINY,
        """
        torch.set_num_threads(1)
        torch.autograd.set_detect_anomaly(True)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = DataLoader(torch.randn(80, 8), 4, True)
        held_out = DataLoader(torch.randn(80, 8), 4)
        import gc
        full = []
        gc.callbacks.append(lambda stage, info: info["generation"] == 2 and full.append(stage))
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
            collect()
            for _ in range(20):  # With no GPU a call is so quick that only close ones are skipped.
                torch.cuda.empty_cache()
        reader = loader._iterator.iterator
        print(reader._num_workers, reader._prefetch_factor, reader._persistent_workers, len(batch))
        print(held_out.batch_size, torch.get_num_threads(), torch.is_anomaly_enabled())
        print(len(full) <= 4)
        with torch.profiler.profile() as profile:
            optimizer.step()
        print(any(event.name == "aten::_fused_adamw_" for event in profile.events()))
        """,
    )
    assert outcome.stdout.split() == ["1", "3", "True", "8", "4", "2", "False", "True", "True"]
    assert len(outcome.in_force) == 9, outcome.report["notes"]


def test_a_fix_that_does_nothing_says_why(shell):
    outcome = shell.applying(
        "workers=0 pin_memory=true tf32=true compile=true debug=off fused_optimizer=true "
        "bucket=true",
        TINY,
        """
        model = nn.GRU(8, 8)
        optimizer = torch.optim.RMSprop(model.parameters())
        for batch in DataLoader(torch.randn(40, 3, 8), 4, True):
            model(batch)[0].sum().backward()
            optimizer.step()
        """,
    )
    reasons = dict(n.split(" had no effect: ") for n in outcome.report["notes"] if "effect" in n)
    assert len(reasons) == 7, outcome.stderr
    assert "already" in reasons["workers=0"] and "no graph" in reasons["compile=true"]
    assert "one length" in reasons["bucket=true"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_learns_with_true_gradients_and_saves_a_clean_model(shell, precision):
    outcome = shell.applying(
        f"autocast={precision}",
        TINY,
        """
        import copy
        model.eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        target = x.sum(1, keepdim=True) / 4
        for step in range(150):
            optimizer.zero_grad()
            twin = copy.deepcopy(model)
            for each in (model, twin):
                for half in (slice(0, 8), slice(8, 16)):
                    out = each(x[half])
                    loss = (out - target[half]).square().mean() / 2
                    loss.backward()
            if step == 5:
                ours, theirs = model[0].weight.grad, twin[0].weight.grad
                print(0 < float((ours - theirs).norm() / theirs.norm()) < 0.05)
            optimizer.step()
        torch.save(model, "model.pt")
        print(loss.item() < 1e-3, model(x).detach().numpy().dtype)
        """,
    )
    assert outcome.stdout.split() == ["True", "True", "float32"]
    assert f"In force: autocast={precision}." in outcome.report["notes"]
    assert b"whyidle" not in (shell.folder / "model.pt").read_bytes()


def test_an_overflow_in_fp16_leaves_zero_gradients(shell):
    loop = """
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        skipped = 0
        for step in range(20):
            optimizer.zero_grad()
            (500 * model(x).sum()).backward()
            skipped += not model[0].weight.grad.any()
            optimizer.step()
        print(0 < skipped < 15, bool(model[0].weight.isfinite().all()))
    """
    assert shell.applying("autocast=fp16", TINY, loop).stdout.split() == ["True", "True"]


def test_compile_reaches_a_bare_sequential_and_keeps_its_names(shell):
    outcome = shell.applying(
        "compile=true",
        """
        import functools, torch
        torch.compile = functools.partial(torch.compile, backend="eager")  # Needs no C compiler.
        """,
        TINY,
        """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(30):
            model(x).sum().backward()
            optimizer.step()
        torch.save(model, "model.pt")
        print(next(iter(model.state_dict())))
        """,
    )
    assert outcome.stdout == "0.weight\n"
    assert "In force: compile=true." in outcome.report["notes"]
    assert outcome.per_step("samples_per_s") == pytest.approx(16)
    assert b"whyidle" not in (shell.folder / "model.pt").read_bytes()


def test_bucketing_gives_every_example_once_with_little_padding(shell):
    outcome = shell.applying(
        "bucket=true",
        """
        import pickle, random, torch
        rows = [(torch.ones(random.randint(1, 99)), n) for n in range(403)]
        weight = torch.ones(1, requires_grad=True)
        loader = torch.utils.data.DataLoader(rows, 8, True, collate_fn=list)
        orders = []
        for epoch in range(2):
            batches = []
            for batch in loader:
                weight.sum().backward()
                weight.data -= 1
                batches.append(batch)
            orders.append([n for batch in batches for _, n in batch])
        padded = sum(len(batch) * max(len(row) for row, _ in batch) for batch in batches)
        print(sorted(orders[0]) == sorted(orders[1]) == list(range(403)), orders[0] != orders[1])
        print(padded < 1.1 * sum(len(row) for row, _ in rows), b"whyidle" in pickle.dumps(loader))
        """,
    )
    assert outcome.stdout.split() == ["True", "True", "True", "False"]


def test_the_file_round_trips_as_editors_save_it(tmp_path):
    setup = setups.Setup({"workers": "4"}, {"b": "é"}, LoaderIdentity("D", 'x = L("a")', True))
    file = tmp_path / setups.FILE_NAME
    for content in (
        setups.encode(setup),
        b"\xef\xbb\xbf" + setups.encode(setup).replace(b"\n", b"\r\n"),
    ):
        file.write_bytes(content)
        assert setups.load(file) == setups.load(tmp_path) == setup


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('fixes = ["warp=9"]', "'warp'"),
        ("[fixes]\nwokers = 4", "Did you mean workers?"),
        ("warp_drive = true", "warp_drive"),
        ('fixes = ["workers=many"]', "'many'"),
        ("format_version = 3", "later whyidle"),
        ("fixes = [", "Cannot apply"),
        pytest.param("fixes = " + "[" * 9999 + "]" * 9999, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_named_and_the_job_does_not_start(shell, text, named):
    shell.write(text, name="bad.toml")
    outcome = shell.python("-c", "print('ran')", flags=["--apply", "bad.toml"])
    assert (outcome.code, outcome.stdout) == (2, "")
    assert named in outcome.stderr and outcome.stderr.count("\n") == 1


def test_varied_values_fill_the_command(shell):
    shell.write('[vary]\nsize = 64\nother = "x"', name="whyidle.toml")
    show = "import json, sys; print(json.dumps(sys.argv[1:]))"
    outcome = shell.run(sys.executable, "-c", show, "-b={size}", "{a}", flags=["--apply", "."])
    assert json.loads(outcome.stdout) == ["-b=64", "{a}"]
    assert "other=x is not applied" in outcome.stderr
