"""Times torch.compile, and keeps the probe out of what it compiles."""

import sys
from types import CodeType, FunctionType
from typing import Any, Dict, Iterator

import torch

from ...core.hooks import Args, Hooks
from ...core.lines import with_inner_code
from ...core.transparent import PROBE_FOLDER
from ...core.watch import Watch


def _is_compiling_before_2_3() -> bool:
    """Dynamo takes a call of its own function for True. Until it is imported, none is traced."""
    return _dynamo is not None and bool(_dynamo.is_compiling())


_dynamo: Any = None
_public = getattr(torch, "compiler", None)
is_compiling = getattr(_public, "is_compiling", _is_compiling_before_2_3)
# Cheaper than the general question, and only Dynamo follows Python's code.
is_dynamo_compiling = getattr(_public, "is_dynamo_compiling", is_compiling)


def install(watch: Watch, hooks: Hooks, runtime: Any) -> None:
    from torch._dynamo import convert_frame, eval_frame

    global _dynamo
    _dynamo = sys.modules["torch._dynamo"]
    forwards, top_level = runtime.forwards, runtime.top_level

    def before_compile(_args: Args, _kwargs: Dict[str, Any]) -> Any:
        runtime.before_compile()
        top_level.before_compile()
        runtime.updates.watch_again()
        return watch.enter() if watch.is_training_thread() else None

    def before_model(args: Args, kwargs: Dict[str, Any]) -> Any:
        runtime.before_compile()
        given = (*args[1:], kwargs) if kwargs else args[1:]
        if top_level.around_compiled(args[0], given):
            return top_level.end
        if not forwards.looking:
            return None
        forwards.before_call(args[0], given)
        return forwards.after_call

    hooks.patch(
        "compile",
        convert_frame,
        "_compile",
        before_compile,
        lambda entered, result: watch.leave("compile", entered),
    )
    hooks.patch(
        "forward",
        eval_frame.OptimizedModule,
        "__call__",
        before_model,
        lambda end, result: end(result),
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
                        yield from (
                            each for each in with_inner_code(member.__code__) if _is_ours(each)
                        )


def _is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(PROBE_FOLDER)
