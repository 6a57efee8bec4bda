"""Call stacks, stored as a tree: a stack is the number of its innermost node."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from whyidle.model.columns import ABSENT

Origin = Literal["user", "library", "framework", "standard"]


class Frame(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str
    origin: Origin
    code: str | None = None
    # From the source around the line, and only where a rule may need them.
    loop_over: str | None = None
    class_name: str | None = None

    @property
    def is_worth_naming(self) -> bool:
        # Pillow's lines tell as little as a framework's. The line that calls it can be changed.
        return self.origin == "user" or (self.origin == "library" and "/PIL/" not in self.file)


class Stacks(msgspec.Struct, dict=True):
    frames: list[Frame] = []
    node_frame: list[int] = []
    node_parent: list[int] = []  # Always an earlier node, or ABSENT.

    def __post_init__(self) -> None:
        nodes = list(zip(self.node_parent, self.node_frame, strict=True))
        for node, (parent, frame) in enumerate(nodes):
            if not (ABSENT <= parent < node and 0 <= frame < len(self.frames)):
                raise ValueError("a stack refers to a frame that is not there")
        self._frame_numbers = {frame: number for number, frame in enumerate(self.frames)}
        self._nodes = {key: node for node, key in enumerate(nodes)}

    def __len__(self) -> int:
        return len(self.node_frame)

    def push(self, parent: int, frame: Frame) -> int:
        number = self._frame_numbers.setdefault(frame, len(self.frames))
        if number == len(self.frames):
            self.frames.append(frame)
        node = self._nodes.setdefault((parent, number), len(self))
        if node == len(self):
            self.node_frame.append(number)
            self.node_parent.append(parent)
        return node

    def add(self, outermost_first: list[Frame]) -> int:
        stack = ABSENT
        for frame in outermost_first:
            stack = self.push(stack, frame)
        return stack

    def leaf(self, stack: int) -> Frame:
        return self.frames[self.node_frame[stack]]

    def nodes(self, stack: int) -> list[int]:
        """The stack and every stack that leads to it, innermost first."""
        nodes = []
        while stack != ABSENT:
            nodes.append(stack)
            stack = self.node_parent[stack]
        return nodes

    def all_nodes(self, stacks: Iterable[int]) -> set[int]:
        return {node for stack in stacks for node in self.nodes(stack)}

    def walk(self, stack: int) -> list[Frame]:
        """Innermost first."""
        return [self.leaf(node) for node in self.nodes(stack)]

    def site(self, stack: int) -> int:
        """The stack without its innermost frames of framework and standard library."""
        while stack != ABSENT and not self.leaf(stack).is_worth_naming:
            stack = self.node_parent[stack]
        return stack
