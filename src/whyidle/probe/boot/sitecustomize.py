"""Loads the probe into any Python that finds a link to this file. Must parse as Python 2."""

import os
import sys

# By path and under a private name, so that nothing else of ours becomes importable.
_PACKAGE = "_whyidle_probe"
_probe_folder = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]


def _load_probe(folder):  # type: ignore[no-untyped-def]
    import _imp
    import importlib.util
    from importlib.machinery import SourceFileLoader

    class Loader(SourceFileLoader):
        def set_data(self, *_args, **_kwargs):  # type: ignore[no-untyped-def]
            """Cache no bytecode: on a full disk it would be cut short, and trusted later."""

        def get_code(self, name):  # type: ignore[no-untyped-def]
            code = SourceFileLoader.get_code(self, name)
            # Warnings and logging pass over frames so named when they look for the caller.
            _imp._fix_co_filename(code, self.path + " <importlib._bootstrap>")  # type: ignore[attr-defined]
            return code

    class Finder:
        def find_spec(self, name, _path=None, _target=None):  # type: ignore[no-untyped-def]
            if name.partition(".")[0] != _PACKAGE:
                return None
            stem = os.path.join(_probe_folder, *name.split(".")[1:])
            file = os.path.join(stem, "__init__.py") if os.path.isdir(stem) else stem + ".py"
            return importlib.util.spec_from_file_location(name, file, loader=Loader(name, file))

    sys.meta_path.insert(0, Finder())
    __import__(_PACKAGE).install(folder)


try:
    _folder = os.environ["WHYIDLE_JOURNAL"]
    # An empty file tells the launcher that a Python of this version got this far.
    open(os.path.join(_folder, "python-%d.%d" % sys.version_info[:2]), "a").close()
    if sys.hexversion >= 0x03060000:
        _load_probe(_folder)  # type: ignore[no-untyped-call]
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
