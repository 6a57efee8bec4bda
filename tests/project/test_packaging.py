import os
import pty
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from conftest import WHYIDLE, pythons

import whyidle

ROOT = Path(__file__).parents[2]
RECORDING = ROOT / "tests/fixtures/format1_torch.whyidle"
NEED_NO_FRAMEWORK = "explain smi compare nsight profiles mutations edits packaging"


def test_version_and_completion(shell):
    assert shell.whyidle("--version").stdout == f"whyidle {whyidle.__version__}\n"
    shell.env |= {
        "_WHYIDLE_COMPLETE": "complete_bash",
        "COMP_WORDS": "whyidle ex",
        "COMP_CWORD": "1",
    }
    assert shell.whyidle().stdout.split() == ["explain"]


def test_help_imports_nothing_heavy(shell):
    imported = shell.execute(sys.executable, "-X", "importtime", *WHYIDLE[1:], "--help").stderr
    assert "typer" in imported
    assert not [
        name for name in ("numpy", "torch", "msgspec", "jinja2") if f" {name}\n" in imported
    ]


@pytest.mark.parametrize("no_color", [False, True])
def test_colour_only_on_a_terminal_that_wants_it(shell, no_color):
    shell.env = {k: v for k, v in shell.env.items() if "COLOR" not in k} | {"TERM": "xterm"}
    assert "\x1b" not in shell.whyidle("explain", RECORDING).stdout
    ours, theirs = pty.openpty()
    variables = shell.env | ({"NO_COLOR": "1"} if no_color else {})
    subprocess.run([*WHYIDLE, "explain", RECORDING], stdout=theirs, env=variables, check=True)
    assert (b"\x1b[32m" in os.read(ours, 9000)) != no_color


def test_another_system_gets_a_clear_message(shell):
    imports = "import sys, sysconfig; from whyidle import cli; sysconfig.get_config_vars()"
    code = f"{imports}; sys.platform = 'darwin'; cli.main()"
    outcome = shell.execute(sys.executable, "-c", code, "run", "--", "true")
    assert outcome.code == 2 and "needs Linux" in outcome.stderr


@pytest.mark.installs
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(shell, source):
    def run(*command):
        outcome = shell.execute(*command)
        assert outcome.code == 0, outcome.stderr
        return outcome.stdout

    shell.env.pop("PYTHONPATH")
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (wanted,), (sdist,) = (shell.folder.glob(f"dist/*.{end}") for end in ("whl", "tar.gz"))
        assert "whyidle/py.typed" in zipfile.ZipFile(wanted).namelist()
        with tarfile.open(sdist) as archive:
            assert any(name.endswith("py.typed") for name in archive.getnames())
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", wanted)
    installed = run("env/bin/pip", "freeze").lower()
    assert not [name for name in ("torch", "tensorflow", "keras", "jax") if name in installed]
    run("env/bin/whyidle", "explain", RECORDING, "-o", "report.html")
    run("env/bin/pip", "install", "torch")
    assert "slow-input" in run("env/bin/whyidle", "demo")


@pytest.mark.installs
@pytest.mark.timeout(900)
def test_the_lowest_declared_versions_work(shell):
    """On the oldest Python that is supported, where there is one."""
    shell.env.pop("PYTHONPATH")
    declared = re.findall(r'"(\S+)>=([\d.]+)",', (ROOT / "pyproject.toml").read_text())
    assert len(declared) == 9
    python = next((each for each in pythons() if "/3.10." in str(each)), sys.executable)
    subprocess.run([python, "-m", "venv", shell.folder / "env"], check=True)
    pins = [f"{name}=={version}" for name, version in declared]
    tools = ["hypothesis", "pytest", "pytest-timeout"]
    subprocess.run([shell.folder / "env/bin/pip", "install", "-q", ROOT, *pins, *tools], check=True)
    files = [ROOT / f"tests/test_{name}.py" for name in NEED_NO_FRAMEWORK.split()]
    options = ["-q", "-p", "no:cacheprovider", "-k", "not the_gate and not a_real_profile"]
    outcome = shell.execute("env/bin/pytest", *options, *files)
    assert outcome.code == 0, outcome.stdout[-3000:]
