"""Finds from the job's source where its user would change each setting."""

import ast
import itertools
import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from whyidle.model.control import Control
from whyidle.model.recording import Loader, Run, Settings
from whyidle.model.secrets import quoted_line
from whyidle.model.stacks import Frame, Stacks
from whyidle.readers.feeding import parsed
from whyidle.readers.syntax import argument_of, callee_of, flag_declared_by, path_of
from whyidle.readers.trainer_options import TRAINERS, Trainer

# By fix: the DataLoader's argument, and its position.
LOADER_ARGUMENTS = {
    "batch_size": ("batch_size", 1),
    "workers": ("num_workers", 5),
    "pin_memory": ("pin_memory", 7),
    "prefetch": ("prefetch_factor", None),
    "persistent_workers": ("persistent_workers", None),
}
MOST_HOPS = 6
PADDING_COLLATOR = "The loader then needs a collator that pads, such as DataCollatorWithPadding."
_BUILDS_LOADER = re.compile(r"Loader$|create_loader$")


def controls_of(run: Run, stacks: Stacks, configured: dict[str, int]) -> dict[str, Control]:
    frames = [each for stack in run.training_stacks[-4:] for each in stacks.walk(stack)]
    built = [each for loader in run.loaders for each in stacks.walk(loader.built_at)]
    files = list(dict.fromkeys(each.file for each in frames + built if each.origin == "user"))
    source = Source(files, configured)
    found: dict[str, Control] = {}
    for trainer in TRAINERS:
        if loop := next((each for each in frames if re.search(trainer.file, each.file)), None):
            found |= _of_trainer(trainer, loop, source, run.settings)
    if run.loaders:
        found |= _of_loader(run.loaders[-1], stacks, source)
    if loader := run.validation_loader:
        own = _of_loader(loader, stacks, source)
        found |= {"evaluation_workers": own["workers"]} if "workers" in own else {}
    checkpointing = _of_checkpointing(source, found.pop("checkpointing=off", None))
    if environments := next(filter(None, map(source.flag, ("num_envs", "n_envs"))), None):
        found["environments"] = environments
    if shards := _given(source, "num_shards", 1):
        found["shards"] = shards
    if attention := _given(source, "attn_implementation", "eager", '"sdpa"'):
        found["attention=sdpa"] = attention
    return found | _of_padding(source) | checkpointing


def _given(source: "Source", keyword: str, value: object, new: str = "False") -> Control | None:
    """Return the control that gives an argument a new value, if one call is given this constant."""
    found = [
        Control("argument", keyword, callee_of(call), file, each.lineno, new)
        for file in source.files
        for call in source.calls_in(file)
        for each in call.keywords
        if each.arg == keyword and getattr(each.value, "value", None) == value
    ]
    if len(found) != 1:
        return None
    return replace(found[0], code=quoted_line(linecache.getline(found[0].file, found[0].line)))


def _of_padding(source: "Source") -> dict[str, Control]:
    if not (given := _given(source, "padding", "max_length")):
        return {}
    calls = (call for file in source.files for call in source.calls_in(file))
    options = {
        n.arg for call in calls if callee_of(call).endswith("Trainer") for n in call.keywords
    }
    # A Trainer that has the tokenizer pads each batch. Any other loader would fail without it.
    if options & {"processing_class", "tokenizer"} and "data_collator" not in options:
        return {"trim_padding": given}
    return {"trim_padding": replace(given, callee="", caveat=PADDING_COLLATOR)}


def _of_checkpointing(source: "Source", of_trainer: Control | None) -> dict[str, Control]:
    """The trainer's option counts only if that is what switched it on."""
    if given := _given(source, "gradient_checkpointing", True):
        return {"checkpointing=off": given}
    return {"checkpointing=off": of_trainer} if of_trainer and of_trainer.form == "flag" else {}


def _of_loader(loader: Loader, stacks: Stacks, source: "Source") -> dict[str, Control]:
    own = [each for each in stacks.walk(loader.built_at) if each.origin == "user"]
    calls = (
        [n for n in source.calls_at(own[0]) if _BUILDS_LOADER.search(callee_of(n))] if own else []
    )
    if len(calls) != 1:
        return {}
    values = {"workers": loader.workers, "batch_size": loader.batch_size}
    is_plain, found = callee_of(calls[0]).endswith("DataLoader"), {}
    for fix, (keyword, position) in LOADER_ARGUMENTS.items():
        if is_plain or fix in values:
            place = position if is_plain else None
            found[fix] = source.control(calls[0], own, keyword, place, values.get(fix))
    return found


def _of_trainer(
    trainer: Trainer, loop: Frame, source: "Source", settings: Settings
) -> dict[str, Control]:
    beside = "".join(linecache.getlines(os.path.join(os.path.dirname(loop.file), trainer.newer[0])))
    newer = {fix: text for fix, text in trainer.newer[1].items() if text.split("=")[0] in beside}
    calls = [
        (call, Frame(file, call.lineno, "", "user"))
        for file in source.files
        for call in source.calls_in(file)
        if trainer.callee and re.search(f"({trainer.callee})$", callee_of(call))
        if call.args or call.keywords or "Trainer" in callee_of(call)
    ]
    found = {}
    for fix, option in (trainer.options | newer).items():
        name, _, literal = option.partition("=")
        if len(calls) == 1:
            control = source.control(calls[0][0], [calls[0][1]], name, None, None)
        elif calls or (source.files and trainer.callee and not source.parses_options()):
            control = Control("argument", name, trainer.usual_callee)
        else:
            control = Control(trainer.form, "--" * (trainer.form == "flag") + name)
        caveat = trainer.caveats_on_cpu.get(fix, "") if settings.device == "cpu" else ""
        if fix in trainer.strategies and not counts_steps(
            [call for call, _ in calls], trainer.strategies[fix]
        ):
            caveat = f'That counts only with {trainer.strategies[fix]}="steps".'
        found[fix] = replace(control, literal=literal or None, caveat=caveat)
    # The trainer's option names an optimizer, so for any other it would change what is learnt.
    calls_of_job = (call for file in source.files for call in source.calls_in(file))
    if settings.optimizer != "AdamW" or any(
        argument_of(n, "optimizers", None) for n in calls_of_job
    ):
        found.pop("fused_optimizer", None)
    return found


def counts_steps(calls: list[ast.Call], strategy: str) -> bool:
    """Whether the source shows that a strategy is "steps", or left as it is."""
    if len(calls) != 1 or any(each.arg is None for each in calls[0].keywords):
        return False
    names = (strategy, strategy.replace("eval_", "evaluation_"))
    given = [each.value for each in calls[0].keywords if each.arg in names]
    return all(getattr(each, "value", None) == "steps" for each in given)


@dataclass
class Source:
    files: list[str]  # The user's own.
    configured: dict[str, int]

    def nodes_in(self, file: str) -> list[ast.AST]:
        tree = parsed(file)
        return list(ast.walk(tree)) if tree else []

    def calls_in(self, file: str) -> list[ast.Call]:
        return [each for each in self.nodes_in(file) if isinstance(each, ast.Call)]

    def calls_at(self, frame: Frame) -> list[ast.Call]:
        return [
            n for n in self.calls_in(frame.file) if n.lineno <= frame.line <= (n.end_lineno or 0)
        ]

    def parses_options(self) -> bool:
        return any(
            "HfArgumentParser" in callee_of(n) for file in self.files for n in self.calls_in(file)
        )

    def control(
        self, call: ast.Call, frames: list[Frame], keyword: str, place: int | None, now: int | None
    ) -> Control:
        """`frames` run outwards from that of the call. `now` is the setting's value, if known."""
        here = Control("argument", keyword, callee_of(call), frames[0].file, call.lineno)
        given = argument_of(call, keyword, place)
        spread = [path_of(each.value) for each in call.keywords if each.arg is None]
        if given is None and spread and self.configured:
            groups = {key.rpartition(".")[0] for key in self.configured}
            group = next((n for n in groups if n and n.split(".")[-1:] == spread[0][-1:]), None)
            return Control("override", f"++{group}.{keyword}") if group else here
        for _ in range(MOST_HOPS):
            path = path_of(given)
            if not path:
                break
            found = self._override(path, now) or (self.flag(path[-1]) if path[1:] else None)
            if found:
                return found
            value, nearer, frames = self._origin(path, frames)
            if value is None:
                return nearer or self.flag(path[-1]) or here
            given, here = value, nearer or here
        return here

    def _origin(
        self, path: list[str], frames: list[Frame]
    ) -> tuple[ast.expr | None, Control | None, list[Frame]]:
        """What a variable is set to, and the control that sets it, if that is a constant."""
        frame, nodes = frames[0], self.nodes_in(frames[0].file)
        around = [
            each
            for each in nodes
            if isinstance(each, ast.FunctionDef)
            and each.lineno <= frame.line <= (each.end_lineno or 0)
        ]
        names = (
            [each.arg for each in around[-1].args.args + around[-1].args.kwonlyargs]
            if around
            else []
        )
        if len(path) == 1 and path[0] in names:
            callers = self.calls_at(frames[1]) if len(frames) > 1 else []
            for call in (each for each in callers if callee_of(each).endswith(around[-1].name)):
                given = argument_of(call, path[0], names.index(path[0]) - (names[0] == "self"))
                control = Control("argument", path[0], callee_of(call), frames[1].file, call.lineno)
                return given, control, frames[1:]
            return None, None, frames
        assigned = [
            each
            for each in nodes
            if isinstance(each, ast.Assign) and [path_of(n) for n in each.targets] == [path]
        ]
        assigned += [  # As in `class CFG: num_workers = 0`.
            each
            for owner in nodes
            if isinstance(owner, ast.ClassDef) and [owner.name] == path[:-1]
            for each in owner.body
            if isinstance(each, ast.Assign) and [path_of(n) for n in each.targets] == [path[-1:]]
        ]
        if len(assigned) != 1:
            return None, None, frames
        value, line = assigned[0].value, assigned[0].lineno
        is_constant = isinstance(value, ast.Constant)
        variable = Control("variable", ".".join(path), "", frame.file, line)
        return value, variable if is_constant else None, [replace(frame, line=line)]

    def _override(self, path: list[str], now: int | None) -> Control | None:
        keys = [
            key
            for key, value in self.configured.items()
            if key.split(".")[-1] == path[-1] and now in (None, value)
        ]
        keys = [key for key in keys if key.split(".")[-2:] == path[-2:]] or keys
        return Control("override", keys[0]) if len(keys) == 1 else None

    def flag(self, destination: str) -> Control | None:
        calls = (each for file in self.files for each in self.calls_in(file))
        flags = (flag for call in calls for flag in flag_declared_by(call, destination))
        every = itertools.chain(flags, self._fields_as_flags(destination))
        return next((Control("flag", each) for each in every), None)

    def _fields_as_flags(self, name: str) -> Iterator[str]:
        """Yield the flag that tyro makes of a dataclass's field."""
        for file in self.files:
            calls = (each for each in self.calls_in(file) if callee_of(each) == "tyro.cli")
            given = {"".join(path_of(each)) for call in calls for each in call.args}
            for owner in self.nodes_in(file):
                fields = (
                    owner.body if isinstance(owner, ast.ClassDef) and owner.name in given else []
                )
                if any(
                    isinstance(n, ast.AnnAssign) and path_of(n.target) == [name] for n in fields
                ):
                    yield "--" + name.replace("_", "-")
