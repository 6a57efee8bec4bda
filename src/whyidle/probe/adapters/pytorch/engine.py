"""What torch is in the middle of. Several hooks must hold still at such times."""


class EngineState:
    def __init__(self) -> None:
        self.has_captured = False
        self.reset()

    def reset(self) -> None:
        self.in_backward = False
        self.is_capturing = False  # A CUDA graph.
        self.differentiates_twice = False  # Whether any backward pass so far has built a graph.
