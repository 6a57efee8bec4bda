"""Times torch.compile, and keeps the probe out of what it compiles."""

import sys
from types import CodeType, FunctionType
from typing import Any, Dict, Iterator

from ...core.hooks import Args, Hooks
from ...core.transparent import PROBE_FOLDER
from ...core.watch import Watch
from .forwards import Forwards


def install(watch: Watch, hooks: Hooks, forwards: Forwards) -> None:
    from torch._dynamo import convert_frame, eval_frame

    def before_compile(_args: Args, _kwargs: Dict[str, Any]) -> Any:
        forwards.compiled = True
        forwards.remove_hooks()
        return watch.enter() if watch.is_training_thread() else None

    def before_model(args: Args, kwargs: Dict[str, Any]) -> Any:
        forwards.compiled = True
        if not forwards.looking:
            return None
        forwards.remove_hooks()
        forwards.before_call(args[0], (*args[1:], kwargs) if kwargs else args[1:])
        return True

    hooks.patch(
        "compile",
        convert_frame,
        "_compile",
        before_compile,
        lambda entered, result: watch.leave("compile", entered),
    )
    hooks.patch(
        "forward", eval_frame.OptimizedModule, "__call__", before_model, forwards.after_call
    )
    # Dynamo meets every frame that starts under a compiled function, callbacks included.
    for code in _probe_code():
        eval_frame.skip_code(code)


def _probe_code() -> Iterator[CodeType]:
    package = __name__.rsplit(".", 3)[0]
    for name, module in list(sys.modules.items()):
        if name.startswith(package):
            for value in vars(module).values():
                for member in vars(value).values() if isinstance(value, type) else (value,):
                    if isinstance(member, FunctionType):
                        yield from _with_inner_code(member.__code__)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    if code.co_filename.startswith(PROBE_FOLDER):
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _with_inner_code(constant)
