import shlex
import subprocess
import sys
import venv

import pytest
from conftest import pythons

from whyidle.checkup.report import judge_environment
from whyidle.model.checkup import Attempt, Environment
from whyidle.model.sensors import GpuSamples, GpuSensors, Machine


def check(shell, python):
    outcome = shell.whyidle("check", "--python", python, "-o", "report.json")
    return outcome, {each["name"]: each for each in outcome.report["frameworks"]}


def causes(framework):
    return [problem["cause"] for problem in framework["problems"]]


def test_a_real_cpu_build_beside_a_gpu(shell, driver):
    import torch

    if torch.version.cuda:
        pytest.skip("the installed torch is a CUDA build")
    driver("0 0 0 0")
    outcome, frameworks = check(shell, sys.executable)
    assert (outcome.code, outcome.report["verdict"]) == (1, "not-on-gpu")
    assert causes(frameworks["torch"]) == ["cpu-build"] and "whl/cu126" in outcome.stdout
    assert causes(frameworks["jax"]) == causes(frameworks["tensorflow"]) == ["cpu-build"]


def test_frameworks_that_crash_on_import_are_findings(shell, driver):
    driver("0 0 0 0")
    venv.create(shell.folder / "env")
    (packages,) = (shell.folder / "env").glob("lib/*/site-packages")
    (packages / "torch.py").write_text("import os; os.abort()")
    (packages / "jax.py").write_text("import ctypes; ctypes.CDLL('libcudnn.so.99')")
    (packages / "tensorflow_gpu-1.14.0.dist-info").mkdir()
    outcome, frameworks = check(shell, "env")
    assert outcome.code == 1 and "signal 6" in outcome.stdout and "libcudnn.so.99" in outcome.stdout
    assert [causes(each) for each in frameworks.values()] == [
        ["broken-import"],
        ["broken-import"],
        ["missing-library"],
    ]


@pytest.mark.parametrize("python", ["missing/python", "true"])
def test_a_wrong_interpreter_gets_one_line(shell, python):
    outcome = shell.whyidle("check", "--python", python)
    assert outcome.code == 2 and outcome.stderr.count("\n") == 1


def environment(attempt, name="torch", capability=(8, 6), cuda=(12, 4), **more):
    gpus = [GpuSensors(0, GpuSamples.from_rows([]), "RTX", "GPU-abc", capability)]
    facts = {
        "python": "python",
        "packages": {},
        "machine": Machine(gpus, driver_version="550.54", cuda_version=cuda),
        "visible_devices": None,
        "container": None,
        "has_nvidia_hardware": True,
    }
    return Environment(attempts={name: attempt}, **facts | more)


def stuck(cuda_build="12.6", **facts):
    return Attempt("devices", "2.9", True, cuda_build, **facts)


NO_DRIVER = Machine([], driver_error="it is not installed")
CASES = [
    ("driver-too-old", "whl/cu126", environment(stuck("13.0"))),
    ("hidden-devices", "unset CUDA_VISIBLE", environment(stuck(), visible_devices="")),
    ("hidden-devices", "unset CUDA_VISIBLE", environment(stuck(), visible_devices="1")),
    (
        "no-kernels",
        "whl/cu128",
        environment(stuck(architectures=["sm_90"]), "torch", (12, 0), (12, 8)),
    ),
    (
        "no-kernels",
        "whl/cu126",
        environment(stuck(architectures=["sm_75"]), "torch", (6, 1), (13, 0)),
    ),
    ("unknown", "pip", environment(stuck(architectures=["sm_80"]), visible_devices="GPU-ab")),
    (
        "missing-library",
        "cudatoolkit=11.2",
        environment(
            stuck("11.2", log="Could not load dynamic library 'libcudnn.so.8'"),
            "tensorflow",
            packages={"tensorflow": "2.10.0"},
        ),
    ),
    ("cpu-build", "'jax[cuda12]'", environment(Attempt("devices"), "jax", packages={"jax": "1"})),
    (
        "container-without-gpu",
        "--gpus all",
        environment(stuck(), machine=NO_DRIVER, container="docker"),
    ),
    ("no-gpu", "--gres", environment(stuck(), machine=Machine([], driver_version="550"))),
    ("no-driver", "ubuntu-drivers", environment(stuck(), machine=NO_DRIVER)),
]


@pytest.mark.parametrize(("cause", "command", "case"), CASES)
def test_each_cause_has_its_command(cause, command, case):
    (finding,) = judge_environment(case).findings
    assert finding.evidence["cause"] == cause and command in " ".join(finding.advice)


def test_a_framework_that_computes_is_healthy_and_no_gpu_is_no_fault_of_its():
    assert judge_environment(environment(Attempt("done", device="RTX"))).verdict == "healthy"
    bare = judge_environment(environment(stuck(), machine=NO_DRIVER, has_nvidia_hardware=False))
    assert (bare.verdict, bare.machine_problem.cause) == ("unknown", "no-gpu")


@pytest.mark.installs
def test_two_real_tensorflows_and_the_wreck_that_removing_one_leaves(shell, driver):
    driver("0 0 0 0")
    old = next(each for each in pythons() if "/3.7." in str(each))
    subprocess.run([old, "-m", "venv", shell.folder / "env"], check=True)
    python = shell.folder / "env/bin/python"

    def pip(*arguments):
        subprocess.run([python, "-m", "pip", "-q", *arguments], check=True)

    pip("install", "--upgrade", "pip")
    pip("install", "tensorflow-gpu==1.14.0", "protobuf<3.21")
    pip("install", "tensorflow==1.14.0")
    assert causes(check(shell, python)[1]["tensorflow"]) == ["conflicting-packages"]
    pip("uninstall", "-y", "tensorflow")
    broken = check(shell, python)[1]["tensorflow"]
    assert causes(broken) == ["broken-import"]
    for command in broken["problems"][0]["commands"]:
        subprocess.run(shlex.split(command), check=True)
    # Whole again, and a GPU build. It now gets as far as asking for the driver's CUDA library.
    mended = check(shell, python)[1]["tensorflow"]
    assert (mended["version"], causes(mended)) == ("1.14.0", ["missing-library"])
