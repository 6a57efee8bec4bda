"""A script that tries one framework on the GPU. It reports after each stage, in case the next dies.

Usage: try_gpu.py packages|torch|tensorflow|jax REPORT_FILE
"""

import importlib.util
import json
import os
import re
import sys
from typing import Any, Dict

facts: Dict[str, Any] = {}


def tell(**more: Any) -> None:
    facts.update(more)
    with open(sys.argv[2], "w", encoding="utf-8") as file:
        json.dump(facts, file)


def packages() -> None:
    """Report the installed versions from their folders' names, which survive a broken install."""
    versions: Dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder):
            match = re.fullmatch(r"([\w.]+)-(\d[^-]*)(-py[\d.]+)?\.(dist|egg)-info", entry)
            if match:
                versions.setdefault(re.sub(r"[_.]+", "-", match.group(1)).lower(), match.group(2))
    found = [name for name in ("torch", "tensorflow", "jax") if importlib.util.find_spec(name)]
    tell(versions=versions, importable=found)


def torch() -> None:
    import torch

    cuda = torch.version.cuda
    tell(version=str(torch.__version__), cuda_build=cuda)
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() if cuda else ""
    tell(
        stage="devices",
        gpu_build=bool(cuda or getattr(torch.version, "hip", None)),
        architectures=(flags or "").split(),
    )
    if facts["gpu_build"]:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        tell(stage="compute", device=torch.cuda.get_device_name(0))
        image = torch.ones(1, 1, 4, 4, device="cuda")
        # One call each of a plain kernel, cuBLAS and cuDNN, which are loaded on first use.
        torch.nn.functional.conv2d(image @ image + 1, image).item()
        tell(stage="done")


def tensorflow() -> None:
    import tensorflow as tf

    tell(version=tf.__version__)
    build: Any = getattr(tf.sysconfig, "get_build_info", dict)()
    is_rocm = getattr(tf.test, "is_built_with_rocm", bool)()
    tell(
        stage="devices",
        gpu_build=bool(tf.test.is_built_with_cuda() or is_rocm),
        cuda_build=str(build.get("cuda_version", "")) or None,
        architectures=list(build.get("cuda_compute_capabilities", [])),
    )
    from tensorflow.python.client import device_lib

    gpus = [each for each in device_lib.list_local_devices() if each.device_type == "GPU"]
    if gpus:
        name = re.search(r"name: ([^,]+)", gpus[0].physical_device_desc)
        tell(stage="compute", device=name.group(1) if name else "GPU")
        graphs = getattr(getattr(tf, "compat", None), "v1", tf)
        with tf.Graph().as_default(), tf.device("/gpu:0"), graphs.Session() as session:
            image = graphs.random_uniform([1, 4, 4, 1])
            session.run(tf.nn.conv2d(image, tf.ones([2, 2, 1, 1]), [1, 1, 1, 1], "SAME"))
        tell(stage="done")


def jax() -> None:
    import jax
    import jax.numpy

    tell(stage="devices", version=jax.__version__)
    gpu = jax.devices("gpu")[0]
    tell(stage="compute", device=gpu.device_kind)
    square = jax.device_put(jax.numpy.ones((4, 4)), gpu)
    float((square @ square).sum())
    tell(stage="done")


if __name__ == "__main__":
    del sys.path[0]  # Our own folder, whose modules must not hide the environment's.
    tell(stage="import")
    try:
        globals()[sys.argv[1]]()
    except Exception as error:
        tell(error="%s: %s" % (type(error).__name__, error))
