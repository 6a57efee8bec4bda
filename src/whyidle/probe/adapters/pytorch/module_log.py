"""Notes which module runs when, in the steps whose lines are traced."""

import re
from typing import Any, Dict, List, Tuple

from ...core import records
from ...core.clock import now_ns
from ...core.watch import Watch
from .engine import EngineState
from .module_hook import ModuleHook

MOST_ENTRIES, MOST_ROOTS = 200000, 64
FEWEST_REPEATED_BLOCKS = 3
NO_MODULE = -1
_WRAPPERS = re.compile(
    r"^module(\.|$)|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.?"
)


class ModuleLog:
    def __init__(self, watch: Watch, engine: EngineState, hook: ModuleHook) -> None:
        self._watch, self._engine, self._hook = watch, engine, hook
        self.reset()

    def reset(self) -> None:
        self._hook.before.discard(self._before)
        self._hook.after.discard(self._after)
        self._log: List[int] = []  # A time and a module's number, in turn.
        self._numbers: Dict[int, int] = {}  # By id.
        self._described: List[Tuple[int, str, str]] = []  # Its root, its path and its class.
        self._running: List[Tuple[int, int]] = []
        self._roots: List[str] = []
        self._recomputed_ns: List[int] = []

    def start(self) -> None:
        if not self._hook.is_suspended:
            self._log += (now_ns(), NO_MODULE)
            self._hook.before.add("modules", self._before)
            self._hook.after.add("modules", self._after)

    def stop(self) -> None:
        if self._described and not self._hook.is_suspended:
            # A loss function is a root too, but has no parts whose names could clash.
            has_several = len({root for root, path, _ in self._described if path}) > 1
            names = [
                path
                if path[:1].isalpha() and not has_several
                else ".".join(filter(None, (self._roots[root], path)))
                for root, path, _ in self._described
            ]
            kinds, log = [each[2] for each in self._described], [*self._log, now_ns(), NO_MODULE]
            self._watch.journal.write(records.Modules(names, kinds, log, self._recomputed_ns))
        self.reset()

    def _before(self, module: Any, _args: Any) -> None:
        # Activation checkpointing calls modules again in the backward pass, and breaks off in them.
        if self._engine.in_backward:
            self._recomputed_ns.append(now_ns())
            del self._recomputed_ns[MOST_ENTRIES:]
        if self._engine.in_backward or not self._watch.spans.is_outermost():
            return
        if id(module) not in self._numbers and len(self._roots) < MOST_ROOTS:
            self._describe(module)
        self._running.append((id(module), self._numbers.get(id(module), NO_MODULE)))
        self._log += (now_ns(), self._running[-1][1])
        if len(self._log) > MOST_ENTRIES:
            self.reset()

    def _after(self, module: Any, _result: Any) -> None:
        if self._watch.spans.is_training_thread() and any(
            each[0] == id(module) for each in self._running
        ):
            while self._running.pop()[0] != id(module):
                pass  # That one raised.
            self._log += (now_ns(), self._running[-1][1] if self._running else NO_MODULE)

    def _describe(self, root: Any) -> None:
        self._roots.append(type(root).__name__)
        waiting = [("", root)]
        while waiting:
            path, module = waiting.pop()
            if id(module) in self._numbers:
                continue
            self._numbers[id(module)] = len(self._described)
            name = _WRAPPERS.sub("", path).strip(".")
            self._described.append((len(self._roots) - 1, name, type(module).__name__))
            children = list(module.named_children())
            # The like blocks of a deep model are counted together.
            is_stack = len(children) >= FEWEST_REPEATED_BLOCKS and all(
                key.isdigit()
                and type(each) is type(children[0][1])
                and any(True for _ in each.children())
                for key, each in children
            )
            prefix = path + "." if path else ""
            waiting += [(prefix + ("*" if is_stack else key), each) for key, each in children]
