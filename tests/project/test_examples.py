import json
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.append(str(EXAMPLES))
from shared import text  # noqa: E402

LINES = text.built_in_lines()[:200]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def files(shell):
    labelled = [f"__label__{len(each) > 60} __label__{' the ' in each}x {each}" for each in LINES]
    for name, lines in (("source", LINES), ("target", LINES), ("labelled", labelled)):
        (shell.folder / name).write_text("\n".join(lines))
    shell.env |= {"KERAS_BACKEND": "jax", "PYTHONPATH": ""}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("char_lstm", "--file source --generate 20", marks=pytest.mark.slow),
        ("classifier", "--file labelled --predict hello"),
        ("bucketed_translator", "--source source --target target"),
        ("lstm_translator", "--source source --target target"),
        pytest.param(
            "transformer",
            "--source source --target target --max-tokens 256",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.parametrize("tuned", [pytest.param(False, marks=pytest.mark.slow), True])
def test_it_learns_from_the_users_files(shell, name, flags, tuned):
    files(shell)
    launcher = TORCHRUN if tuned and name == "transformer" else []
    flags = [*flags.split(), *["--tuned"] * tuned, "--seconds", 1, "--width", 32]
    outcome = shell.execute(
        sys.executable, *launcher, EXAMPLES / f"{name}.py", *flags, "--curve", "log"
    )
    assert outcome.code == 0, outcome.stderr
    losses = [each["loss"] for each in json.loads((shell.folder / "log").read_text())]
    assert min(losses[1:]) < losses[0]
    if name == "classifier":
        assert outcome.stdout.splitlines()[-1].count("__label__") == 3


def test_files_as_they_are_saved_read_like_clean_ones(tmp_path):
    clean, saved = tmp_path / "clean", tmp_path / "saved"
    clean.write_text("__label__a café one\n__label__b __label__a two\n", "utf-8")
    saved.write_bytes(
        "\ufeff__label__a cafe\u0301 one \r\n\r\n__label__b __label__a two\r\n\r\n".encode()
    )
    assert text.read_lines(saved) == text.read_lines(clean)
    assert text.read_labelled(saved) == [(["café", "one"], ["a"]), (["two"], ["b", "a"])]
    assert text.read_pairs(saved, clean) == text.read_pairs(clean, clean)


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        (b"a\nb\n", b"a\n", "has 2 lines of text and .* has 1"),
        (b"a\n\nb\nc\n", b"a\nb\n\nc\n", "Line 2 is blank in only one"),
        (b"\n", b"a", "is empty"),
        ("é".encode("utf-16"), b"a", "not UTF-8"),
    ],
)
def test_bad_parallel_files_name_the_cause(tmp_path, source, target, cause):
    (tmp_path / "source").write_bytes(source)
    (tmp_path / "target").write_bytes(target)
    with pytest.raises(SystemExit, match=cause):
        text.read_pairs(tmp_path / "source", tmp_path / "target")
