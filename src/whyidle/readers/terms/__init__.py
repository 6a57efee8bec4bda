"""Finds all that goes with a job's batch size: its learning rates and its counts of updates."""

import ast
import functools
import re

from whyidle.model.recording import Run
from whyidle.model.stacks import Stacks
from whyidle.model.terms import JobTerms, Term
from whyidle.model.trial import BlockResult
from whyidle.readers.syntax import argument_of, callee_of
from whyidle.readers.terms import rates
from whyidle.readers.terms.counters import Count, Counters
from whyidle.readers.terms.loops import Loops
from whyidle.readers.terms.numbers import FOLLOWS, Numbers
from whyidle.readers.terms.program import Program, dotted, with_imported
from whyidle.readers.terms.trainer import TrainerTerms
from whyidle.readers.trainer_options import COUNT_ARGUMENTS, KERAS_COUNT_ARGUMENTS, TRAINERS

KERAS_BATCH_SIZE = 32


class TermsReader:
    def __init__(self, run: Run, stacks: Stacks) -> None:
        self._settings = run.settings
        training = [each for stack in run.training_stacks[-4:] for each in stacks.walk(stack)]
        built = [each for loader in run.loaders[-1:] for each in stacks.walk(loader.built_at)]
        frames = [*training, *built, *stacks.walk(run.settings.compiled_at)]
        self._files = with_imported(each.file for each in frames if each.origin == "user")
        self._builds_loader = next((each for each in built if each.origin == "user"), None)
        self._trainers = [
            TrainerTerms(trainer, trainer.recipe, frame.file)
            for trainer in TRAINERS
            for frame in training
            if trainer.recipe and re.search(trainer.recipe.file, frame.file)
        ][:1]

    @functools.cached_property
    def wanted(self) -> dict[str, list[str]]:
        """By file, the names whose values the job must report."""
        trees = Program(self._files, {}).trees
        names = {file: set(map(dotted, ast.walk(tree))) - {""} for file, tree in trees.items()}
        # A namespace of flags is often parsed in one file, and used in another.
        shared = {name for some in names.values() for name in some if "." in name}
        wanted = {file: sorted(some | shared) for file, some in names.items()}
        return wanted | {each.file: each.wanted() for each in self._trainers}

    def read(
        self,
        readings: list[BlockResult],
        later: BlockResult | None = None,
        edited: dict[str, str] | None = None,
    ) -> JobTerms:
        """Read a few results of one start, or else `later`, of a start with `edited` sources."""
        last = later or readings[-1]
        numbers, loader = Numbers(self._files, edited or {}, last), last.loader
        terms = JobTerms(passes=last.batches_per_step)
        terms.own_batch_size = loader.batch_size if loader else None
        numbers.batch_size = self._batch_size(numbers, terms.own_batch_size)
        for trainer in self._trainers:
            trainer.read_settings(numbers, last.frames, terms)
        terms.batch_size = [n for n in dict.fromkeys(numbers.batch_size) if n != FOLLOWS]
        counters = Counters(numbers, readings, readings[-1].batches_per_step)
        loops = Loops(numbers, counters, loader, terms.passes)
        terms.length, limits = loops.read()
        terms.accumulation = terms.accumulation or counters.accumulation()
        counts = [*counters.counts(), *self._scheduled(numbers, counters)]
        for trainer in self._trainers:
            terms.length, limit = trainer.length()
            limits, counts = [limit], counts + trainer.intervals(terms.length.steps)
        rates.add(terms, numbers, self._settings.optimizer)
        terms.can_shorten = all(found is not None for found, _ in limits)
        _add_counts(terms, [each for each in limits + counts if not numbers.follows(each[0])])
        return terms

    def _batch_size(self, numbers: Numbers, size: int | None) -> list[Term]:
        settings, frame = self._settings, self._builds_loader
        if settings.trainer == "keras" and settings.input_kind == "arrays":
            fits = numbers.calls_of(r"\.fit")
            if len(fits) == 1 and not argument_of(fits[0], "batch_size", 2):
                return numbers.new_argument(fits[0], "batch_size", KERAS_BATCH_SIZE) or []
            given = numbers.arguments([(r"\.fit", "batch_size", 2)])
        elif settings.trainer == "keras":
            given = numbers.arguments([("batch", "batch_size", 0)])
        else:
            given = [
                argument
                for call in numbers.calls
                if frame and numbers.file_of(call) == frame.file
                if call.lineno <= frame.line <= (call.end_lineno or 0)
                for place in [1 if callee_of(call).endswith("DataLoader") else None]
                if (argument := argument_of(call, "batch_size", place))
            ]
        return numbers.all_terms(n for n in given if numbers.value(n) in (None, size)) or []

    def _scheduled(self, numbers: Numbers, counters: Counters) -> list[Count]:
        table = COUNT_ARGUMENTS if counters.has_scheduler else []
        table = table + KERAS_COUNT_ARGUMENTS * (self._settings.trainer == "keras")
        return [(numbers.terms(each), counters.scheduled) for each in numbers.arguments(table)]


def _add_counts(terms: JobTerms, counts: list[Count]) -> None:
    taken = {*terms.accumulation, *terms.rates}
    for found, kind in counts:
        for each in found or ():
            if each.value > 1 and each.value == int(each.value) and each not in taken:
                (terms.update_counts if kind == "updates" else terms.batch_counts).append(each)
                taken.add(each)
