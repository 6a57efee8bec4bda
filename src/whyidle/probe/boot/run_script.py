"""run_script.py SCRIPT ARGUMENTS...: runs a script as Python would, but read by io.open_code."""

import io
import os
import sys
import types
from importlib.machinery import SourceFileLoader

del sys.argv[0]
path, script = os.path.abspath(sys.argv[0]), types.ModuleType("__main__")
if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    sys.path[0] = os.path.dirname(os.path.realpath(path))
vars(script).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
vars(script)["__builtins__"] = sys.modules["builtins"]
with io.open_code(path) as file:
    code = compile(file.read(), path, "exec")
sys.modules["__main__"], runner = script, sys.modules["__main__"]
exec(code, vars(script))
