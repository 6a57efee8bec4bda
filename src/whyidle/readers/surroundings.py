"""Notes the loop and the class that a line is in, so that a saved run needs no source."""

import ast

from msgspec.structs import replace

from whyidle.model.recording import Process
from whyidle.model.secrets import quoted_line
from whyidle.model.stacks import Frame, Stacks
from whyidle.readers.feeding import parsed
from whyidle.readers.loops import COMPREHENSIONS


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
