"""What a block of `run --auto` says of a PyTorch job's loader."""

from typing import Any, Dict

from ...core.runtime import Trainer


class OnlineTrialHooks(Trainer):
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._ready_at_start = 0

    def _read_ahead(self) -> Any:
        fix = dict(self._loop.fixes.switched_on()).get("workers")
        return fix if fix and fix.is_on else None

    def _ready(self) -> int:
        fix = self._read_ahead()
        return int(fix.own.epoch.pool.ready()) if fix and fix.own.epoch else 0

    def begin_timed_steps(self) -> None:
        self._ready_at_start = self._ready()

    def block_facts(self) -> Dict[str, Any]:
        loaders, fix = self._loop.runtime.loaders, self._read_ahead()
        options, passes = loaders.training_options(), self._loop.watch.last_step.backward_passes
        facts: Dict[str, Any] = {"batches_per_step": max(passes, 1)}
        if options:
            facts["loader"] = options._replace(workers=fix.workers if fix else options.workers)
            facts.update(loader=facts["loader"]._asdict(), restart_ns=loaders.restart_ns)
        if fix:
            facts["drained_batches"] = self._ready_at_start - self._ready()
            facts["restart_ns"] = fix.own.restart_ns or loaders.restart_ns
            facts["redraws"] = fix.own.drew or fix.news.read("drew") is not None
        return facts
