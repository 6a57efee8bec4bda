"""Times torch.compile, and keeps the probe out of what it compiles."""

import re
import sys
from types import CodeType, FunctionType
from typing import Any, Callable, Dict, Iterator

import torch

from ...core.hooks import Args
from ...core.lines import with_inner_code
from ...core.literals import without_secret_literals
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


def install(
    watch: Watch, hook: ModuleHook, facts: Dict[str, Any], before_compile: Callable[[], None]
) -> None:
    private_names.require("compile")
    from torch._dynamo import convert_frame, eval_frame

    global _dynamo
    _dynamo, spans, patch = sys.modules["torch._dynamo"], watch.spans, watch.hooks.patch

    def before(args: Args, _kwargs: Dict[str, Any]) -> Any:
        before_compile()
        return (spans.enter(), args[:1]) if spans.is_training_thread() else None

    def after(token: Any, _result: Any) -> None:
        spans.leave("compile", token[0])
        failures = getattr(_dynamo.utils, "guard_failures", {})
        for failure in (each for code in token[1] for each in failures.get(code, [])[-1:]):
            reason = str(failure).partition("\n")[0].partition(" # ")[0]
            facts["failed_guard"] = without_secret_literals(re.sub(r"^\d+/\d+: ", "", reason))[:200]

    patch("compile", convert_frame, "_compile", before, after)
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
