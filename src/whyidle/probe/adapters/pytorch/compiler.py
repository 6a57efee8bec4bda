"""Times torch.compile, and keeps the probe out of what it compiles."""

import sys
from types import CodeType, FunctionType
from typing import Any, Callable, Dict, Iterator

import torch

from ...core.hooks import Args
from ...core.lines import with_inner_code
from ...core.transparent import PROBE_FOLDER
from ...core.watch import Watch
from . import private_names
from .module_hook import ModuleHook


def _is_compiling_before_2_3() -> bool:
    """Whether Dynamo is tracing, which it cannot be before it has been imported."""
    return _dynamo is not None and bool(_dynamo.is_compiling())


_dynamo: Any = None
_public = getattr(torch, "compiler", None)
is_compiling = getattr(_public, "is_compiling", _is_compiling_before_2_3)
# Cheaper than that general question, and only Dynamo follows a hook's Python.
is_dynamo_compiling = getattr(_public, "is_dynamo_compiling", is_compiling)


def install(watch: Watch, hook: ModuleHook, before_compile: Callable[[], None]) -> None:
    private_names.require("compile")
    from torch._dynamo import convert_frame, eval_frame

    global _dynamo
    _dynamo, spans, patch = sys.modules["torch._dynamo"], watch.spans, watch.hooks.patch

    def before(_args: Args, _kwargs: Dict[str, Any]) -> Any:
        before_compile()
        return spans.enter() if spans.is_training_thread() else None

    patch("compile", convert_frame, "_compile", before, lambda at, _: spans.leave("compile", at))
    model = eval_frame.OptimizedModule
    patch("forward", model, "__call__", hook.before_compiled, hook.after_compiled)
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
