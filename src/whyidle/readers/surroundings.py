"""Notes what the source around the sampled lines shows, so that a saved run needs no source."""

import ast
from collections.abc import Iterator

from msgspec.structs import replace

from whyidle.model.recording import Process
from whyidle.model.secrets import quoted_line
from whyidle.model.stacks import Frame, Stacks
from whyidle.readers.feeding import parsed
from whyidle.readers.known_code import is_transform
from whyidle.readers.loops import COMPREHENSIONS
from whyidle.readers.syntax import callee_of


def add_surroundings(stacks: Stacks, processes: list[Process]) -> None:
    """Note the loop and the class of each line that ran during training."""
    # Start-up is left out, since its imports run in too many files to parse.
    seen: set[int] = set()
    for process in processes:
        for timeline in filter(None, [process.timeline, *process.earlier_timelines]):
            seen.update(timeline.lines.stack.tolist())
        if run := process.run:
            training = run.samples.stack[run.samples.at_ns > run.steps.end_ns[0]]
            seen.update(
                *(n.tolist() for n in (run.spans.stack, run.worker_samples.stack, training))
            )
    for number in {stacks.node_frame[node] for node in stacks.all_nodes(seen)}:
        if stacks.frames[number].is_worth_naming:
            stacks.frames[number] = _with_surroundings(stacks.frames[number])
    transform_lists = list(_transform_lists(stacks.frames))
    for run in filter(None, (each.run for each in processes)):
        run.transform_lists = transform_lists


def _transform_lists(frames: list[Frame]) -> Iterator[list[Frame]]:
    """Yield the calls of each list in the user's files that builds a transform that has run."""
    classes = {each.class_name for each in frames if is_transform(each)}
    for file in dict.fromkeys(each.file for each in frames if each.origin == "user" and classes):
        tree = parsed(file)
        for items in (n.elts for n in (ast.walk(tree) if tree else ()) if isinstance(n, ast.List)):
            calls = [(callee_of(n).rpartition(".")[2], n) for n in items if isinstance(n, ast.Call)]
            if any(name in classes for name, _ in calls):
                yield [
                    Frame(file, call.lineno, name, "user", quoted_line(ast.unparse(call)))
                    for name, call in calls
                ]


def _with_surroundings(frame: Frame) -> Frame:
    node: ast.AST | None = parsed(frame.file)
    loop, class_name = None, None
    while node is not None:
        if isinstance(node, ast.ClassDef):
            class_name = node.name
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            loop = None
        elif isinstance(node, ast.For | ast.While):
            loop = node.iter if isinstance(node, ast.For) else node.test
        elif isinstance(node, COMPREHENSIONS):
            loop = node.generators[0].iter
        inner = (n for n in ast.iter_child_nodes(node) if isinstance(n, ast.stmt | ast.expr))
        node = next((n for n in inner if n.lineno <= frame.line <= (n.end_lineno or 0)), None)
    loop_over = quoted_line(ast.unparse(loop)) if loop else None
    return replace(frame, loop_over=loop_over, class_name=class_name)
