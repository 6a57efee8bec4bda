"""The change to the user's source that would do what the winning fixes did."""

import ast
import copy
import linecache
import re
import sys
from collections import defaultdict

from whyidle.model.recording import Settings
from whyidle.model.report import Place
from whyidle.model.setup import Setup
from whyidle.model.tuning import Edit

# Fixes that are one argument of a call: how the callee's name ends, and the argument.
Keywords = dict[str, tuple[str, str]]
Position = tuple[int, int]  # A line and a column.
_LOADER, _OPTIMIZER = "Loader", "Adam|AdamW|SGD|Adagrad"
KEYWORDS = {
    "workers": (_LOADER, "num_workers"),
    "prefetch": (_LOADER, "prefetch_factor"),
    "persistent_workers": (_LOADER, "persistent_workers"),
    "pin_memory": (_LOADER, "pin_memory"),
    "batch_size": (_LOADER, "batch_size"),
    "fused_optimizer": (_OPTIMIZER, "fused"),
    "threads": ("set_num_threads", ""),
}
POSITIONS = {
    KEYWORDS["batch_size"]: 1,
    KEYWORDS["workers"]: 5,
    KEYWORDS["threads"]: 0,
    ("fit", "batch_size"): 2,
}

# Arguments that the callee refuses beside a fix.
CLASHES = {
    "workers=0": ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"),
    "fused_optimizer=true": ("foreach",),
}
ADVICE = {
    "workers=0": "Pass num_workers=0, and no persistent_workers, prefetch_factor or timeout.",
    "fused_optimizer": "Pass fused=True. Fused SGD is unsafe on a CPU's 16-bit weights, and with "
    "momentum beside a GradScaler or "
    "layers that are unfrozen later; and Lightning's mixed precision cannot clip a fused one.",
    "pin_memory": "Pass pin_memory=True, and non_blocking=True where a batch goes to the GPU.",
    "threads": "Call torch.set_num_threads({value}) before training.",
    "debug": "Take anomaly detection out, and unset CUDA_LAUNCH_BLOCKING.",
    "gc=rare": "Take this collection out of the loop, or run it every few hundred steps.",
    "gc=freeze": "Call gc.freeze() once the model and the data are loaded.",
    "empty_cache": "Take empty_cache() out of the loop, or run it every few hundred steps.",
    "tf32": 'Call torch.set_float32_matmul_precision("high") before training.',
    "cudnn_benchmark": "Set torch.backends.cudnn.benchmark = {value} before training.",
    "autocast=bf16": "Put this call under torch.autocast(device, torch.bfloat16).",
    "autocast=fp16": "Put this call under torch.autocast(device), and use a torch.amp.GradScaler.",
    "compile=true": "Wrap the model that is called here in torch.compile(model).",
    "compile=cuda-graphs": 'Wrap the model called here in torch.compile(mode="reduce-overhead").',
    "bucket": "Give this loader a batch_sampler that groups examples of like length.",
    "max_tokens": "Pass batch_sampler=whyidle.feed.TokenBatchSampler(lengths, {value}).",
    "cuda_graph": "Wrap the step that calls this model in whyidle.feed.GraphedStep.",
}
GRAPH_ADVICE = {
    "steps_per_execution": "Pass steps_per_execution={value}. Batch callbacks then run less.",
    "mixed_precision": "Before building the model, call keras.mixed_precision.set_global_policy("
    '"mixed_{value}"), and give the output layer dtype="float32".',
    "prefetch": "End this dataset with .prefetch({value}).",
    "debug": "Take the forced eager mode out.",
}
_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


def _graph_keywords(settings: Settings) -> Keywords:
    keywords = {name: ("compile", name) for name in ("steps_per_execution", "jit_compile")}
    if settings.input_kind == "tf.data":
        return keywords | {"workers": ("map", "num_parallel_calls")}
    return keywords | {"batch_size": ("fit", "batch_size")}


def edits_for(
    setup: Setup, changed_flags: list[str], places: dict[str, list[Place]], settings: Settings
) -> list[Edit]:
    is_torch = not (settings.keras or settings.graph_runtime)
    keywords, advice = (KEYWORDS, ADVICE) if is_torch else (_graph_keywords(settings), GRAPH_ADVICE)
    if not is_torch and "workers" not in keywords:
        advice = advice | {"workers": "Give this dataset workers={value}."}
    if not is_torch and "batch_size" not in keywords:
        advice = advice | {"batch_size": "Batch this dataset by {value}."}
    edits = [Edit([label], f"Put {label} in the command.") for label in changed_flags]
    together: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for name in setup.fixes:
        place = next(iter(places.get(name, [])), None)
        key = (place.file, place.line) if place else ("", 0)
        together[(*key, keywords[name][0] if name in keywords else name)].append(name)
    for names in together.values():
        fixes = {name: setup.fixes[name] for name in names}
        text = " ".join(_advice(*each, advice, keywords) for each in fixes.items())
        edits.append(_edit(fixes, text, places.get(names[0], []), keywords))
    return edits


def _python(value: str) -> str:
    return value.capitalize() if value in ("true", "false") else _PRECISIONS.get(value, value)


def _advice(name: str, value: str, advice: dict[str, str], keywords: Keywords) -> str:
    text = advice.get(f"{name}={value}") or advice.get(name) or ADVICE.get(name)
    keyword = keywords[name][1] if name in keywords else name
    return (text or f"Pass {keyword}={{value}}.").replace("{value}", _python(value))


def _edit(fixes: dict[str, str], advice: str, places: list[Place], keywords: Keywords) -> Edit:
    edit = Edit(Setup(fixes).labels, advice)
    if not places:
        return edit
    own = places[-1]
    if "*args" in (places[0].code or ""):
        places = [own]  # A trainer's wrapper, which only hands the user's arguments on.
    edit.file, edit.line, edit.before = own.file, own.line, own.code
    if "-packages" in places[0].file:
        library = places[0].file.rpartition("-packages/")[2]
        edit.advice += f" A library does this, at {library}:{places[0].line}; use its own option."
    elif fixes.keys() <= keywords.keys():
        _rewrite_call(edit, own, fixes, keywords)
    return edit


def _rewrite_call(edit: Edit, place: Place, fixes: dict[str, str], keywords: Keywords) -> None:
    source = "".join(linecache.getlines(place.file))
    call = _find_call(source, place.line, keywords[next(iter(fixes))][0])
    if call is None or not (call.args or call.keywords):
        return
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    # Behind these, an argument may be given already.
    if None in given or any(isinstance(each, ast.Starred) for each in call.args):
        return
    if "batch_sampler" in given and "batch_size" in fixes:
        return
    wanted, splices = copy.deepcopy(call), []
    last = max([*call.args, *given.values()], key=_start)
    for name, value in fixes.items():
        keyword, text = keywords[name][1], _python(value)
        new, position = (
            ast.parse(text, mode="eval").body,
            POSITIONS.get(keywords[name], sys.maxsize),
        )
        clashing = CLASHES.get(f"{name}={value}", ())
        wanted.keywords = [each for each in wanted.keywords if each.arg not in clashing]
        if position < len(call.args):
            wanted.args[position] = new
            splices.append((_start(call.args[position]), _end(call.args[position]), text))
        elif keyword in given:
            next(each for each in wanted.keywords if each.arg == keyword).value = new
            splices.append((_start(given[keyword]), _end(given[keyword]), text))
        else:
            wanted.keywords.append(ast.keyword(keyword, new))
            splices.append((_end(last), _end(last), f", {keyword}={text}"))
    # Splicing keeps the layout and comments. Where it goes wrong, the call is written anew.
    for attempt in (splices, [(_start(call), _end(call), ast.unparse(wanted))]):
        line, before, after, whole = _spliced(source, attempt)
        result = _find_call(whole, call.lineno, keywords[next(iter(fixes))][0])
        if result is not None and ast.dump(result) == ast.dump(wanted):
            edit.line, edit.before, edit.after = line, before.strip(), after.strip()
            return


def _start(node: ast.expr) -> Position:
    return node.lineno, node.col_offset


def _end(node: ast.expr) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _spliced(
    source: str, splices: list[tuple[Position, Position, str]]
) -> tuple[int, str, str, str]:
    """The first line that changes, those lines before and after, and the whole new source."""
    first, final = min(each[0][0] for each in splices), max(each[1][0] for each in splices)
    lines = source.encode().split(b"\n")  # Columns count bytes of UTF-8.
    text = before = b"\n".join(lines[first - 1 : final])

    def offset(line: int, column: int) -> int:
        return sum(len(each) + 1 for each in lines[first - 1 : line - 1]) + column

    for start, end, replacement in sorted(splices, key=lambda each: each[0])[::-1]:
        text = text[: offset(*start)] + replacement.encode() + text[offset(*end) :]
    whole = b"\n".join([*lines[: first - 1], text, *lines[final:]])
    return first, before.decode(), text.decode(), whole.decode()


def _find_call(source: str, line: int, callee: str) -> ast.Call | None:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The job's Python may be newer than ours.
        return None
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0)
        if re.search(f"({callee})$", ast.unparse(node.func))
    ]
    return calls[0] if len(calls) == 1 else None
