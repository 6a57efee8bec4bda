"""A larger batch with all that goes with it, as new values for the job's own numbers."""

import linecache
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from whyidle.fixes.number_edits import checksum_of, edited_line
from whyidle.fixes.patch import Rewrites
from whyidle.fixes.rewriting import Rewrite
from whyidle.model.plan import Setup
from whyidle.model.terms import JobTerms, NumberEdit, OwnTerms, Term
from whyidle.model.tuning import Edit

PARTS = ("accumulation", "batch_size", "max_tokens", "lr_scale")


class Recipe:
    def __init__(self, setup: Setup, terms: JobTerms) -> None:
        self.values: dict[Term, int | float] = {}
        self.names: list[str] = []  # Of the fixes that these values stand for.
        self._setup, fixes = setup, setup.fixes
        self._terms = terms
        passes = int(fixes.get("accumulation") or terms.passes)
        batch_ratio = terms.passes / passes
        if "batch_size" in fixes and terms.own_batch_size:
            batch_ratio = int(fixes["batch_size"]) / terms.own_batch_size
        if terms.batch_size and batch_ratio != 1:
            self._scale(terms.batch_size, batch_ratio)
            self._scale(terms.accumulation, passes / terms.passes)
            self.names += ["batch_size", "accumulation"]
        if terms.rates and (self.values or not terms.rates_follow_batch):
            scale = float(fixes.get("lr_scale", 1)) / (
                batch_ratio if terms.rates_follow_batch else 1
            )
            scaled = {each: float(f"{each.value * scale:.4g}") for each in terms.rates}
            self.values |= scaled if scale != 1 else {}
            self.names.append("lr_scale")
        self._scale(terms.update_counts, 1 / setup.update_ratio)
        self._scale(terms.batch_counts, passes / terms.passes / setup.update_ratio)
        self.names = [name for name in fixes if name in self.names]

    def _scale(self, terms: Iterable[Term], factor: float) -> None:
        for each in terms if factor != 1 else ():
            self.values[each] = max(round((each.value + each.offset) * factor), 1) - each.offset

    @property
    def labels(self) -> list[str]:
        return [f"{name}={self._setup.fixes[name]}" for name in self.names]

    def applied(self) -> Setup:
        """Return the setup that runs the job with these values."""
        if not self.values:
            return replace(self._setup, own_terms=None)
        # A flag's default is edited, since a shell script around the job may not pass flags on.
        flags = {n.flag: value for n, value in self.values.items() if n.flag and not n.span}
        return replace(
            self._setup, own_terms=OwnTerms(self.labels, flags, self._number_edits(self.values))
        )

    def _number_edits(self, terms: Iterable[Term]) -> list[NumberEdit]:
        return [
            NumberEdit(at, checksum_of(linecache.getline(at.file, at.line)), self.values[term])
            for term in terms
            if (at := term.span)
        ]

    @property
    def is_whole_in_flags(self) -> bool:
        return all(each.flag for each in self.values)

    @property
    def is_whole_in_source(self) -> bool:
        """Whether a patch could hold all of it. Half a recipe would do harm."""
        left = {*PARTS} & self._setup.fixes.keys() - {*self.names}
        return not left and all(each.span for each in self.values)

    def flag_edits(self) -> list[Edit]:
        """Return the flags to add: all if they are enough, and otherwise those that must be."""
        flags = [
            f"{term.flag} {value}"
            for term, value in self.values.items()
            if term.flag and (self.is_whole_in_flags or not term.span)
        ]
        return [Edit(self.labels, f"Add {' '.join(flags)} to the command.")] * bool(flags)

    def line_edits(self) -> Rewrites:
        lines: dict[tuple[str, int], list[Term]] = defaultdict(list)
        for term in self.values:
            if term.span:
                lines[term.span.file, term.span.line].append(term)
        made = []
        for (file, line), terms in sorted(lines.items()):
            before = linecache.getline(file, line).rstrip("\n")
            after = edited_line(before, self._number_edits(terms))
            advice = f"Change {' and '.join(dict.fromkeys(map(self._role_of, terms)))}."
            edit = Edit(self.labels, advice, file, line, before.strip(), after.strip())
            made.append((edit, Rewrite(line, before, after)))
        return made

    def _role_of(self, term: Term) -> str:
        terms = self._terms
        roles = (
            (terms.batch_size, "the batch size"),
            (terms.accumulation, "the accumulation"),
            (terms.rates, "the learning rate"),
        )
        return next((role for some, role in roles if term in some), "what is counted in steps")
