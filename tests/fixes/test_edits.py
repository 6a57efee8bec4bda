import subprocess
from types import SimpleNamespace

import pytest

from whyidle.fixes.edits import edits_for
from whyidle.model.plan import Setup
from whyidle.model.recording import Loader, Settings
from whyidle.model.report import Place
from whyidle.model.terms import JobTerms

NO_CONTROLS = SimpleNamespace(settings=Settings(), controls={}, loaders=[])
CASES = [
    ("é = DataLoader(données)", {"workers": "4"}, 1, "é = DataLoader(données, num_workers=4)"),
    (
        "x = data.DataLoader(Set(a, b), 8, num_workers=args.n)  # train",
        {"workers": "2", "persistent_workers": "true", "batch_size": "64"},
        1,
        "x = data.DataLoader(Set(a, b), 64, num_workers=2, persistent_workers=True)  # train",
    ),
    ("x = DataLoader(\n    data,\n    num_workers=0,\n)", {"workers": "4"}, 3, "num_workers=4,"),
    ("x = DataLoader(\n    data,\n)", {"workers": "4"}, 2, "data,\n    num_workers=4,"),
    ("x = DataLoader(\n    data,  # raw\n)", {"workers": "4"}, 2, "data, num_workers=4,  # raw"),
    (
        "o = optim.Adam(m.parameters())",
        {"fused_optimizer": "true"},
        1,
        "o = optim.Adam(m.parameters(), fused=True)",
    ),
    ("torch.set_num_threads(32)", {"threads": "2"}, 1, "torch.set_num_threads(2)"),
    (
        "x = DataLoader(data, **options)",
        {"workers": "4", "persistent_workers": "true"},
        1,
        "x = DataLoader(data, **{**options, 'num_workers': 4, 'persistent_workers': True})",
    ),
    ("x = DataLoader(data, **options)", {"workers": "0"}, 1, None),
    ("x = DataLoader(data, **some, **others)", {"workers": "4"}, 1, None),
    ("x = DataLoader(*given, **options)", {"workers": "4"}, 1, None),
    (
        "o = Adam(w for w in ws if w.requires_grad)",
        {"fused_optimizer": "true"},
        1,
        "o = Adam((w for w in ws if w.requires_grad), fused=True)",
    ),
    ("x = DataLoader((a + b))", {"workers": "4"}, 1, "x = DataLoader(a + b, num_workers=4)"),
    ("o = SGD(ws, foreach=True)", {"fused_optimizer": "true"}, 1, "o = SGD(ws, fused=True)"),
    (
        "x = DataLoader(d, num_workers=2, persistent_workers=True,\n  prefetch_factor=4)",
        {"workers": "0"},
        1,
        "x = DataLoader(d, num_workers=0)",
    ),
    ("x = make(data)", {"workers": "4"}, 1, None),
]


@pytest.mark.parametrize(("source", "fixes", "line", "after"), CASES)
def test_the_call_is_rewritten_only_where_that_is_sure(tmp_path, source, fixes, line, after):
    file = tmp_path / "train.py"
    file.write_text(source + "\n", encoding="utf-8")
    places = {name: [Place(str(file), 1, source, "main", "setting")] for name in fixes}
    (edit,), _ = edits_for(Setup(fixes), [], places, NO_CONTROLS, "", JobTerms())
    assert (edit.file, edit.line, edit.after) == (str(file), line, after)
    compile(source.replace(edit.before, after or edit.before), "train.py", "exec")


@pytest.mark.parametrize("imports", ["import torch\n", ""])
def test_workers_for_python_3_14_come_with_a_start_method_or_not_at_all(
    tmp_path, monkeypatch, imports
):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "train.py"
    file.write_text(f"{imports}x = DataLoader(data)\n")
    places = {"workers": [Place(str(file), 1 + bool(imports), "", "main", "setting")]}
    loader = Loader(0, False, False, True, 0, 0, start_method="forkserver")
    run = SimpleNamespace(settings=Settings(), controls={}, loaders=[loader])
    edits, patch = edits_for(Setup({"workers": "4"}), [], places, run, str(file), JobTerms())
    assert "set_start_method" in edits[1].advice
    if imports:
        assert "num_workers=4" in patch and '+multiprocessing.set_start_method("fork"' in patch
    else:
        assert patch is None


def test_a_librarys_line_is_not_offered_for_editing():
    places = [
        Place("/env/site-packages/lib/trainer.py", 9, "DataLoader(data)", "fit", "setting"),
        Place("train.py", 3, "trainer.fit()", "main", "caller"),
    ]
    (edit,), _ = edits_for(
        Setup({"workers": "4"}), [], {"workers": places}, NO_CONTROLS, "", JobTerms()
    )
    assert (edit.file, edit.line, edit.after) == ("train.py", 3, None)
    assert "lib/trainer.py:9" in edit.advice


SCRIPT = (
    "import gc\nimport torch\n\nloader = DataLoader(data)\nfor _ in loader:\n    gc.collect()\n"
)
PATCHED = SCRIPT.replace("(data)", "(data, num_workers=4)").replace("gc.collect()", "pass")
PATCHED = PATCHED.replace("torch\n", "torch\ntorch.set_num_threads(2)\n")
SAVED = {
    "plain": str,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ["train.py", "my code/é.py"])
def test_git_applies_the_patch(tmp_path, monkeypatch, saved, name):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(SAVED[saved](SCRIPT).encode())
    places = {
        fix: [Place(str(file), n, "", "", "setting")] for fix, n in (("workers", 4), ("gc", 6))
    }
    setup = Setup({"workers": "4", "gc": "rare", "threads": "2", "bucket": "true"})
    edits, patch = edits_for(setup, [], places, NO_CONTROLS, str(file), JobTerms())
    subprocess.run(["git", "apply"], input=patch.encode(), check=True)
    assert file.read_bytes() == SAVED[saved](PATCHED).encode()
    assert [each.fixes for each in edits if not each.in_patch] == [["bucket=true"]]
    assert patch.startswith("# Not in this patch")
