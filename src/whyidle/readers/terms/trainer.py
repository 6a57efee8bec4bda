"""Reads a trainer's options from the running job, and finds where its user sets each one."""

import ast
from dataclasses import dataclass

from whyidle.model.terms import JobTerms, RunLength, Term
from whyidle.model.trial import FrameValues
from whyidle.readers.controls import counts_steps
from whyidle.readers.syntax import argument_of, callee_of
from whyidle.readers.terms.counters import Count
from whyidle.readers.terms.numbers import FOLLOWS, Numbers
from whyidle.readers.trainer_options import RecipeOptions, Trainer


@dataclass
class TrainerTerms:
    trainer: Trainer
    options: RecipeOptions
    file: str  # Of the frames that hold them.

    def wanted(self) -> list[str]:
        return [self.options.steps, *(f"{self.options.owner}.{n}" for n in self.options.names)]

    def read_settings(self, numbers: Numbers, frames: list[FrameValues], terms: JobTerms) -> None:
        """Take in what the job reported, and add its batch size, accumulation and rate."""
        options, callee, self._numbers = self.options, self.trainer.callee, numbers
        own = (each.numbers.items() for each in frames if each.file == self.file)
        self._values = {name: value for items in own for name, value in items}
        self._calls: list[ast.Call] = [
            each
            for each in (numbers.calls_of(callee) if callee else ())
            if each.args or each.keywords or "Trainer" in callee_of(each)
        ]
        if options.batch_size:
            numbers.batch_size = self._terms(options.batch_size) or []
            terms.own_batch_size = terms.own_batch_size or int(self._value(options.batch_size))
        if terms.passes > 1:
            terms.accumulation = self._terms(options.accumulation) or []
        terms.rates = self._terms(options.rate) or []

    def _value(self, name: str) -> float:
        return self._values.get(f"{self.options.owner}.{name}", 0)

    def _terms(self, name: str) -> list[Term] | None:
        """Return an option's terms: in the call that takes it, or else as a flag."""
        value = self._value(name)
        if not value or len(self._calls) > 1:
            return None
        if not self._calls:
            return [Term(value, None, f"--{name}")] if self.options.has_flags else None
        if given := argument_of(self._calls[0], name, None):
            return self._numbers.terms(given)
        return self._numbers.new_argument(self._calls[0], name, value)

    def length(self) -> tuple[RunLength, Count]:
        """Return how long the run is, and what sets that."""
        name, steps = self.options.limit, int(self._values.get(self.options.steps, 0)) or None
        limit = self._terms(name) if self._value(name) > 0 else [FOLLOWS]
        length = RunLength("epochs" if self._numbers.follows(limit) else "updates", steps)
        is_timed = any(argument_of(call, "max_time", None) for call in self._calls)
        return RunLength("time") if is_timed else length, (limit, "updates")

    def intervals(self, run_steps: int | None) -> list[Count]:
        unused = [
            self.trainer.options[name]
            for name, strategy in self.trainer.strategies.items()
            if self._calls and not counts_steps(self._calls, strategy)
        ]
        counts: list[Count] = []
        for name in (*self.options.update_counts, *self.options.batch_counts):
            found = None if name in unused else self._terms(name)
            is_in_source = all(each.span and not each.span.keyword for each in found or ())
            # A default that the run never reaches is not worth a mention.
            if is_in_source or not run_steps or self._value(name) <= run_steps:
                kind = self.options.update_counts
                counts.append((found, "updates" if name in kind else "batches"))
        return counts
