"""Loads the probe into any Python that has this folder on PYTHONPATH. Must parse as Python 2."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]

try:
    _folder = os.environ["WHYIDLE_JOURNAL"]
    # An empty file tells the launcher that a Python of this version got this far.
    open(os.path.join(_folder, "python-%d.%d" % sys.version_info[:2]), "a").close()
    if sys.hexversion >= 0x03060000:
        import importlib.util

        # By path and under a private name, so that nothing else of ours becomes importable.
        _spec = importlib.util.spec_from_file_location(
            "_whyidle_probe", os.path.join(os.path.dirname(_here), "__init__.py")
        )
        if _spec and _spec.loader:
            _probe = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
            _spec.loader.exec_module(_probe)
            _probe.install(_folder)
except (KeyError, EnvironmentError):
    pass  # The launcher is gone, and the job goes on unwatched.

# This file hides any other sitecustomize, so run that one too.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if "sitecustomize" not in str(_error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
