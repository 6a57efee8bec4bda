"""No file that whyidle writes holds a secret of the command's or of the source's."""

import gzip
import shlex
import sys
import zipfile

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import BY_HAND

from whyidle import explain, reports
from whyidle.model.secrets import command_line, harmless_command, harmless_next_step
from whyidle.model.tuning import Edit, Tuning
from whyidle.probe.core.literals import without_secret_literals, without_secret_words


@pytest.mark.parametrize(
    "command",
    [
        "python train.py SOLVER.IMS_PER_BATCH=16 --lr 3e-4 --sizes=1,2,4 +trainer.amp=true -j4",
        "python -m torch.distributed.run --nproc-per-node=2 src/train.py --max-tokens 4096",
        "accelerate launch train.py --use_auth_token --fp16 --key_dim 64 --batchSize '{batch}'",
        "env CUDA_VISIBLE_DEVICES=0,1 sh train.sh --data /usr/lib -batch_size 4 -- conf/a.yaml",
    ],
)
def test_what_is_known_to_be_harmless_stays(command):
    assert command_line(harmless_command(shlex.split(command))) == command


FORMS = [
    "--header 'Authorization: Bearer X'",
    "https://X@git.example.com/a",
    "--data=https://files.example.com/a.csv?sig=X",
    "--notify https://hooks.example.com/services/T0/B0/X",
    """'{"api_key":"X"}'""",
    "--api-key X --hf_token=X logger.wandb.api_key=X +hub.token=X --password -X",
    "hooks.example.com/X.json --pw X",
    "X --anything X OTHER=X -pX",
    "-c 'HF_TOKEN=X python train.py'",
    "--export=ALL,HF_AUTH=X postgresql://me:X@db/runs",
]


@given(st.from_regex(r"[A-Za-z]{5}[A-Za-z0-9/+_-]{3,40}={0,2}", fullmatch=True))
def test_no_form_of_a_secret_stays_in_a_command(secret):
    for form in FORMS:
        kept = harmless_command(["python", "train.py", *shlex.split(form.replace("X", secret))])
        assert secret not in str(kept[2:]) and "train.py" in kept
        assert harmless_next_step(f"whyidle run -- {command_line(kept)}").endswith("stands for")


def test_a_number_or_a_path_is_no_harmless_password():
    kept = harmless_command(["train", "--password", "20260101", "--secret=a/b.txt"])
    assert kept == ["train", "--password", "...", "--secret=..."]


@pytest.mark.parametrize(
    "line",
    [
        'x = batch["token_type_ids"].to("cuda:0")  # on the first GPU',
        'Image.open(f"{root}/train/{name}.jpg").convert("RGB")',
        'ids = tokenizer(text, padding="max_length", return_tensors="pt")',
        'print(f"Epoch {n}: loss {loss:.4f}")',
        'login(token=os.environ["HF_TOKEN"])',
    ],
)
def test_ordinary_literals_stay(line):
    assert without_secret_literals(line) == line


@pytest.mark.parametrize(
    "secret", ["hunter22", "hf_AbCdEfGhIjKl", "sk-live-abcd-efgh", "wJa/K7MDENG"]
)
@pytest.mark.parametrize(
    "line",
    [
        'get(url, headers={"Authorization": "Bearer X"})',
        "fetch('https://files.example.com/a?sig=X')",
        'Client("X").read(index)',
        'read(f"""X""")  # was X',
        'open_store("s3", "X',
    ],
)
def test_literals_that_could_be_credentials_go(line, secret):
    kept = without_secret_literals(line.replace("X", secret))
    assert secret not in kept and without_secret_literals(kept) == kept


def test_an_ordinary_word_goes_where_the_line_speaks_of_credentials():
    assert "swordfish" not in without_secret_literals('connect("db", "me", "swordfish")')


def test_an_error_message_keeps_its_sense():
    said = without_secret_words("403 Forbidden for url: https://a.example.com/x?sig=abc token=abc")
    assert said == "403 Forbidden for url: https://... token=..."
    for message in ("Invalid token hf_QwErTyUiOpAsDfGhJkLzXcVbNm", "{'password': 'QwErTy'}"):
        assert "QwErTy" not in without_secret_words(message)


def test_no_file_of_a_run_holds_one_and_the_terminal_shows_the_command_as_typed(shell):
    job = """
        import time
        fetch = lambda *_: time.sleep(0.01)
        for _ in range(40):
            fetch("https://files.example.com/a?sig=SeCrEt42")
            step()
    """
    words = [word for form in FORMS for word in shlex.split(form.replace("X", "SeCrEt42"))]
    flags = ["-o", "r.html", "-o", "r.md", "--save", "saved", "--trace", "trace.json.gz"]
    outcome = shell.python(shell.write(BY_HAND, job), *words, flags=flags)
    assert shlex.join(words) in outcome.stderr
    (recording,) = shell.folder.glob("saved/*")
    written = [(shell.folder / name).read_bytes() for name in ("report.json", "r.html", "r.md")]
    written.append(gzip.decompress((shell.folder / "trace.json.gz").read_bytes()))
    written.append(zipfile.ZipFile(recording).read("recording.json"))
    assert b'fetch(\\"...\\")' in written[-1]
    assert not [each for each in written if b"SeCrEt42" in each]
    assert f"-- {sys.executable} {shell.folder / 'job.py'} --header ..." in explain(recording).next

    line = 'DataLoader(Shards("https://files.example.com/a?sig=SeCrEt42"))'
    edit = Edit(["workers=2"], "Pass it.", "job.py", 1, line, line)
    fields = msgspec.structs.asdict(explain(recording)) | {"trials": [], "best": None}
    fields |= {"best_by_risk": {}, "batch_curve": None, "rewrites": [], "protection": ""}
    tuning = Tuning(**fields, unit="steps", elapsed_s=1, edits=[edit], patch=f"-{line}\n")
    for name in ("t.json", "t.html", "t.md", "t.diff"):
        content = reports.format_for(shell.folder / name)(tuning, lambda: None)
        assert (b"SeCrEt42" in content) == (name == "t.diff")
