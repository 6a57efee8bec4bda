"""Why a framework cannot compute on the GPU, and what to type."""

import re
import shlex
from collections.abc import Iterator

from whyidle.checkup import remedies
from whyidle.model.checkup import Attempt, Environment, Problem

# These all write the same files, so the last one installed wins, and removing one breaks the rest.
TENSORFLOWS = ("tensorflow-gpu", "tensorflow", "tensorflow-cpu", "tf-nightly-gpu", "tf-nightly")
_JAX_PLUGIN = re.compile(r"jax-cuda(\d+)-plugin")
_MISSING_LIBRARY = re.compile(
    r"(lib[\w.+-]{1,60}\.so[\d.]*): cannot open shared object"
    r"|(?:Could not (?:load dynamic|dlopen) library '|Unable to load )(lib[\w.+-]{1,60}|cu[A-Z]+)"
)
_OPTIONAL_LIBRARIES = ("libnvinfer", "libcupti")


def machine_problem(environment: Environment) -> Problem | None:
    machine = environment.machine
    if machine.gpus:
        return None
    error = machine.driver_error or "it lists no GPU"
    if "differ" in error:
        message = f"NVIDIA's driver was updated while it was in use: {error}."
        return Problem("driver-mismatch", message, ["sudo reboot"])
    if "may not" in error:
        message = f"NVIDIA's driver is there, but {error}. Ask to join the group that owns these:"
        return Problem("no-permission", message, ["ls -l /dev/nvidia*"])
    if environment.container == "apptainer":
        message = "This container has no GPU. Start it again with the host's."
        return Problem("container-without-gpu", message, ["apptainer exec --nv ..."])
    if machine.driver_version and not environment.container:
        message = f"NVIDIA's driver works, and {error}. On a cluster, ask for one."
        return Problem("no-gpu", message, ["srun --gres=gpu:1 ..."])
    if environment.container:
        message = (
            "This container was started without its host's GPU. Start it again with --gpus"
            if environment.has_nvidia_hardware
            else "This container has no GPU. If its host has one, start it again with --gpus"
        )
        message += ", which needs the NVIDIA Container Toolkit on the host."
        return Problem("container-without-gpu", message, ["docker run --gpus all ..."])
    if environment.has_nvidia_hardware:
        message = f"The machine has an NVIDIA GPU and no working driver: {error}. On Ubuntu:"
        return Problem("no-driver", message, ["sudo ubuntu-drivers install", "sudo reboot"])
    return Problem("no-gpu", f"No NVIDIA GPU was found, and as for the driver, {error}.")


def problems_of(name: str, environment: Environment) -> list[Problem]:
    attempt = environment.attempts[name]
    found = list(_package_problems(name, attempt, environment))
    if environment.machine.gpus and attempt.stage != "import":
        found += _device_problems(name, attempt, environment)
    if not found and environment.machine.gpus:
        error = (attempt.error or "it lists no GPU").splitlines()[0][:300]
        message = f"It is built for the GPU and cannot use it ({error}). Reinstalling may help."
        found.append(Problem("unknown", message, _reinstall(name, environment)))
    return found


def _package_problems(name: str, attempt: Attempt, environment: Environment) -> Iterator[Problem]:
    reinstall, rivals = _reinstall(name, environment), _conflicting(name, environment.packages)
    if rivals:
        yield Problem(
            "conflicting-packages",
            f"{' and '.join(rivals)} are installed together, and conflict. Removing only one would "
            "break the other.",
            reinstall,
        )
    elif attempt.stage == "import":
        if library := _missing_library(attempt.error or ""):
            yield _library_problem(name, library, environment)
        else:
            error = (attempt.error or "no reason was given").strip().splitlines()[0][:300]
            message = f"Its import is broken ({error})."
            if name == "tensorflow" and re.search(
                r"No module named 'tensorflow|no attribute", error
            ):
                message += " Removing one of two TensorFlow packages deletes the files of both."
            yield Problem("broken-import", message, reinstall)
    elif not _is_gpu_build(name, attempt, environment.packages):
        yield Problem("cpu-build", f"{name} {attempt.version} is a CPU-only build.", reinstall)


def _device_problems(name: str, attempt: Attempt, environment: Environment) -> Iterator[Problem]:
    machine, reinstall = environment.machine, _reinstall(name, environment)
    if hidden := remedies.hiding(environment.visible_devices, machine):
        yield Problem("hidden-devices", f"{hidden}.", [remedies.UNHIDE])
    if not _is_gpu_build(name, attempt, environment.packages):
        return
    said = f"{attempt.error}\n{attempt.log}"
    plugins = [match[1] for each in environment.packages if (match := _JAX_PLUGIN.fullmatch(each))]
    build = remedies.version_of(plugins[0] if name == "jax" and plugins else attempt.cuda_build)
    shortfall = remedies.driver_shortfall(build, machine)
    if shortfall or re.search(r"driver.{0,40}(too old|insufficient)", said):
        reason = shortfall or f"driver {machine.driver_version} is too old for this build"
        # Only these two have builds for older drivers.
        commands = reinstall if name != "tensorflow" else []
        advice = "Update the driver" + ", or install a build that fits it" * bool(commands)
        yield Problem("driver-too-old", f"{reason[0].upper()}{reason[1:]}. {advice}.", commands)
    elif "no kernel image" in said or _lacks_kernels(attempt, machine.gpus[0].capability):
        gpu = machine.gpus[0]
        capability = " (compute capability {}.{})".format(*gpu.capability) if gpu.capability else ""
        has = f" It has them for {', '.join(attempt.architectures)}." * bool(attempt.architectures)
        message = f"This build has no kernels for {gpu.name}{capability}.{has}"
        yield Problem(
            "no-kernels",
            message,
            reinstall
            if name != "tensorflow"
            else [f"{_pip(environment)} install --upgrade 'tensorflow[and-cuda]'"],
        )
    elif library := _missing_library(said):
        yield _library_problem(name, library, environment)
    elif "out of memory" in said.lower():
        yield Problem("gpu-full", "The GPU's memory is taken by other processes.", ["nvidia-smi"])


def _conflicting(name: str, packages: dict[str, str]) -> list[str]:
    if name == "tensorflow":
        rivals = [each for each in TENSORFLOWS if each in packages]
    elif name == "jax":
        rivals = list(filter(_JAX_PLUGIN.fullmatch, packages))
        if len(rivals) == 1 and packages[rivals[0]] != packages.get("jaxlib", packages[rivals[0]]):
            rivals.append("jaxlib")
    else:
        rivals = []
    return [f"{each} {packages[each]}" for each in rivals] if len(rivals) > 1 else []


def _is_gpu_build(name: str, attempt: Attempt, packages: dict[str, str]) -> bool:
    if name == "jax":
        return any(map(_JAX_PLUGIN.fullmatch, packages)) or "cuda" in packages.get("jaxlib", "")
    return bool(attempt.gpu_build)


def _lacks_kernels(attempt: Attempt, capability: tuple[int, int] | None) -> bool:
    """Binary code runs on later GPUs of its own major version, and PTX on every later one."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", each) for each in attempt.architectures]
    if capability is None or not any(built):
        return False
    return not any(
        (int(m[2]), int(m[3])) <= capability and (m[1] == "compute" or int(m[2]) == capability[0])
        for m in built
        if m
    )


def _missing_library(text: str) -> str | None:
    names = (match[1] or match[2] for match in _MISSING_LIBRARY.finditer(text))
    found = next((name for name in names if not name.startswith(_OPTIONAL_LIBRARIES)), None)
    return found or ("a CUDA library" if "Cannot dlopen some GPU libraries" in text else None)


def _library_problem(name: str, library: str, environment: Environment) -> Problem:
    if library.startswith("libcuda.so"):
        return Problem(
            "missing-library",
            f"It cannot load {library}, which is the driver's own. Reinstall the driver or, in a "
            "container, start it with NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
        )
    version = _tensorflow_version(environment.packages)
    if name == "tensorflow" and (remedies.version_of(version) or (9, 0)) < (2, 14):
        return Problem(
            "missing-library",
            f"It cannot load {library}. TensorFlow {version} brings no CUDA of its own: install "
            "the toolkit and cuDNN that it was built for, and put them on the library path.",
            [
                f"conda install -c conda-forge {_toolkit(remedies.version_of(version) or (2, 13))}",
                'export LD_LIBRARY_PATH="$CONDA_PREFIX/lib:$LD_LIBRARY_PATH"',
            ],
        )
    message = f"It cannot load {library}. Its own packages bring CUDA's libraries with them."
    return Problem("missing-library", message, _reinstall(name, environment))


def _toolkit(tensorflow: remedies.Version) -> str:
    tested = (
        ((2, 12), "11.8", "8"),
        ((2, 5), "11.2", "8.1"),
        ((2, 4), "11.0", "8.0"),
        ((2, 1), "10.1", "7.6"),
        ((1, 13), "10.0", "7.6"),
    )
    cuda, cudnn = next(((c, d) for since, c, d in tested if tensorflow >= since), ("9.0", "7"))
    return f"cudatoolkit={cuda} cudnn={cudnn}"


def _pip(environment: Environment) -> str:
    return f"{shlex.quote(environment.python)} -m pip"


def _tensorflow_version(packages: dict[str, str]) -> str | None:
    return next((packages[each] for each in TENSORFLOWS[:3] if each in packages), None)


def _reinstall(name: str, environment: Environment) -> list[str]:
    """Commands that leave one whole GPU build, whatever is there now."""
    pip, packages, machine = _pip(environment), environment.packages, environment.machine
    if name == "torch":
        companions = [each for each in ("torchvision", "torchaudio") if each in packages]
        return [remedies.torch_command(pip, machine, companions)]
    if name == "jax":
        stale = [each for each in packages if re.fullmatch(r"jax(lib|-cuda\d+-\w+)?", each)]
        recent = (machine.cuda_version or (0, 0)) >= (13, 0) and all(
            (gpu.capability or (0, 0)) >= (7, 5) for gpu in machine.gpus
        )
        wanted = f"jax[cuda{13 if recent else 12}]"
    else:
        stale, version = (
            [each for each in TENSORFLOWS if each in packages],
            _tensorflow_version(packages),
        )
        number = remedies.version_of(version) or (9, 0)
        wanted = "tensorflow-gpu" if number < (2, 1) else "tensorflow"
        wanted += "[and-cuda]" * (number >= (2, 14)) + (f"=={version}" if version else "")
    return [f"{pip} uninstall -y {' '.join(stale)}"] * bool(stale) + [
        f"{pip} install {shlex.quote(wanted)}"
    ]
