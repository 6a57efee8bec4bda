import pytest

from whyidle.fixes.edits import edits_for
from whyidle.model.plan import Setup
from whyidle.model.recording import Settings
from whyidle.model.report import Place

CASES = [
    ("é = DataLoader(données)", {"workers": "4"}, 1, "é = DataLoader(données, num_workers=4)"),
    (
        "x = data.DataLoader(Set(a, b), 8, num_workers=args.n)  # train",
        {"workers": "2", "persistent_workers": "true", "batch_size": "64"},
        1,
        "x = data.DataLoader(Set(a, b), 64, num_workers=2, persistent_workers=True)  # train",
    ),
    ("x = DataLoader(\n    data,\n    num_workers=0,\n)", {"workers": "4"}, 3, "num_workers=4,"),
    (
        "o = optim.Adam(m.parameters())",
        {"fused_optimizer": "true"},
        1,
        "o = optim.Adam(m.parameters(), fused=True)",
    ),
    ("torch.set_num_threads(32)", {"threads": "2"}, 1, "torch.set_num_threads(2)"),
    ("x = DataLoader(data, **options)", {"workers": "4"}, 1, None),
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
    (edit,) = edits_for(Setup(fixes), [], places, Settings())
    assert (edit.file, edit.line, edit.after) == (str(file), line, after)
    compile(source.replace(edit.before, after or edit.before), "train.py", "exec")


def test_a_librarys_line_is_not_offered_for_editing():
    places = [
        Place("/env/site-packages/lib/trainer.py", 9, "DataLoader(data)", "fit", "setting"),
        Place("train.py", 3, "trainer.fit()", "main", "caller"),
    ]
    (edit,) = edits_for(Setup({"workers": "4"}), [], {"workers": places}, Settings())
    assert (edit.file, edit.line, edit.after) == ("train.py", 3, None)
    assert "lib/trainer.py:9" in edit.advice
