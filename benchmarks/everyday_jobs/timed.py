"""timed.py SCRIPT ARGUMENT...: runs a PyTorch script, and times it from its first update."""

import os
import runpy
import sys
import time

from torch.optim.optimizer import register_optimizer_step_pre_hook

began_s = []
register_optimizer_step_pre_hook(lambda *_: None if began_s else began_s.append(time.monotonic()))
sys.argv = sys.argv[1:]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
print("trained in", time.monotonic() - began_s[0])
