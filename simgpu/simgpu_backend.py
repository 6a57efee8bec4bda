"""torch calls `install` at the end of its import, through the entry point that `simgpu` writes."""

import ctypes
import os


def install():
    import torch

    if "SIMGPU_METERS" in os.environ:
        ctypes.CDLL(os.path.join(torch.__path__[0], "..", "simgpu_operators.so"))
        torch.backends.cudnn.enabled = False
        for kind in ("flash", "mem_efficient", "cudnn"):
            getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
