"""Replays a whole training step as one CUDA graph."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

from whyidle.probe.fixes.pytorch import replay
from whyidle.probe.fixes.pytorch.nested import map_tensors, tensors_in

R = TypeVar("R")
# A graph is checked at its first replay, and then again after this many times as many.
CHECK_SPACING = 16


class GraphedStep(Generic[R]):
    """Calls `step`, and from the third batch of each shape on, replays it as a CUDA graph.

    `step` takes a batch that is on the GPU. It clears the gradients, runs the backward pass and
    the optimizer, and returns tensors. It must change nothing but `model` and `optimizer`: a replay
    runs no Python, and a check runs the step more than once and then undoes that.

    Where a step cannot be recorded, or its graph gives other results than it does, it runs eagerly
    with a warning. `fallbacks` has the reasons, and `replays` counts the steps that were replayed.
    """

    def __init__(
        self, step: Callable[..., R], model: torch.nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        self.replays = 0
        self._step = step
        self._model = model
        self._optimizer = optimizer
        self._graphs = replay.Graphs(_warn)
        self._rates: dict[int, tuple[torch.Tensor, float]] = {}
        self._pool: Any = None

    @property
    def fallbacks(self) -> list[str]:
        return list(dict.fromkeys(self._graphs.fallbacks.values()))

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        batch = (args, kwargs)
        inputs = tensors_in(batch)
        if reason := self._hindrance(inputs):
            self._graphs.give_up("", reason)
            return self._eagerly(batch)
        self._make_capturable()
        shape = replay.shape_of((batch, self._model.training, self._fixed_settings()))
        graph = self._graphs.recorded.get(shape)
        if graph is None and self._graphs.wants_one(shape):
            graph = self._record(shape, batch)
        if graph is not None and graph.replays >= graph.next_check:
            graph.next_check = max(CHECK_SPACING * graph.replays, 1)
            if not self._agrees(graph, batch):
                self._graphs.give_up(shape, "its graph gives other results than the step does")
                graph = None
        if graph is None:
            return self._eagerly(batch)
        self.replays, graph.replays = self.replays + 1, graph.replays + 1
        return self._replay(graph, inputs)  # type: ignore[no-any-return]

    def _eagerly(self, batch: Any) -> R:
        # A loss that kept its history would tie the weights' gradients to the default stream.
        return map_tensors(torch.Tensor.detach, self._step(*batch[0], **batch[1]))  # type: ignore[no-any-return]

    def _hindrance(self, inputs: list[torch.Tensor]) -> str | None:
        if not self._is_on_gpu(inputs):
            return replay.NO_GPU
        if isinstance(self._model, torch.nn.parallel.DistributedDataParallel) or (
            torch.distributed.is_available()
            and torch.distributed.is_initialized()
            and torch.distributed.get_world_size() > 1
        ):
            return "a replay would skip the Python that keeps the ranks in step"
        return None

    @property
    def _device(self) -> torch.device:
        return self._optimizer.param_groups[0]["params"][0].device  # type: ignore[no-any-return]

    def _is_on_gpu(self, inputs: list[torch.Tensor]) -> bool:
        return all(each.is_cuda for each in (*inputs, self._optimizer.param_groups[0]["params"][0]))

    def _make_capturable(self) -> None:
        """Adam and its kin otherwise count their steps on the host."""
        for group in self._optimizer.param_groups:
            if group.get("capturable") is False:
                group["capturable"] = True
                for weight in group["params"]:
                    state = self._optimizer.state.get(weight, {})
                    if "step" in state:
                        state["step"] = state["step"].to(weight.device)

    def _fixed_settings(self) -> list[Any]:
        """Loading a checkpoint puts the optimizer's state in new tensors, which no graph knows."""
        groups = self._optimizer.param_groups
        state = self._optimizer.state.get(groups[0]["params"][0], {})
        return [
            [each.data_ptr() for each in tensors_in(state)],
            hash(tuple(weight.requires_grad for group in groups for weight in group["params"])),
            *(
                {
                    k: v
                    for k, v in group.items()
                    if k != "params" and (k != "lr" or not _has_rate(group))
                }
                for group in groups
            ),
        ]

    def _update_rates(self) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            if _has_rate(group):
                if index not in self._rates:
                    self._rates[index] = torch.zeros((), device=group["params"][0].device), 0.0
                tensor, rate = self._rates[index]
                if rate != group["lr"]:
                    self._rates[index] = tensor.fill_(group["lr"]), group["lr"]

    @contextlib.contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """So that a schedule reaches the graph."""
        self._update_rates()
        groups = self._optimizer.param_groups
        try:
            for index, (tensor, _) in self._rates.items():
                groups[index]["lr"] = tensor
            yield
        finally:
            for index, (_, rate) in self._rates.items():
                groups[index]["lr"] = rate

    def _record(self, shape: str, batch: Any) -> "_Graph | None":
        static = map_tensors(torch.clone, batch)
        graph = _Graph(tensors_in(static))
        try:
            with self._rates_on_device(), self._undone():
                reason = self._capture(graph, lambda: self._eagerly(static))
        except RuntimeError as error:
            reason = f"recording it failed: {str(error).partition(chr(10))[0]}"
        if reason:
            self._graphs.give_up(shape, reason)
            return None
        self._graphs.recorded[shape] = graph
        return graph

    def _capture(self, graph: "_Graph", step: Callable[[], Any]) -> str | None:
        if reason := replay.recurrent_dropout_in(self._model) or replay.waits_for_device(step):
            return reason
        # The graph may write to these, whatever a later step does with them.
        graph.kept = [weight.grad for weight in self._model.parameters()]
        recording = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with replay.capturing(recording, self._device, self._pool):
            graph.outputs = step()
        graph.run = recording.replay
        return None

    def _replay(self, graph: "_Graph", inputs: list[torch.Tensor]) -> Any:
        self._update_rates()
        for static, given in zip(graph.inputs, inputs, strict=True):
            static.copy_(given, non_blocking=True)
        graph.run()
        return map_tensors(torch.clone, graph.outputs)

    def _state(self) -> list[torch.Tensor]:
        own = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        found = [*own, *self._model.buffers(), *tensors_in(list(self._optimizer.state.values()))]
        return [each.detach() for each in found]

    @contextlib.contextmanager
    def _undone(self) -> Iterator[list[torch.Tensor]]:
        """Gives the state as it is now, and puts that back afterwards."""
        state = self._state()
        before = [each.clone() for each in state]
        with replay.random_state_kept(self._device):
            try:
                yield before
            finally:
                for tensor, saved in zip(state, before, strict=True):
                    tensor.copy_(saved)

    def _agrees(self, graph: "_Graph", batch: Any) -> bool:
        count = sum(len(group["params"]) for group in self._optimizer.param_groups)

        def effects(run: Callable[[], Any]) -> list[list[torch.Tensor]]:
            with self._undone() as before:
                outputs = [[each.detach().clone()] for each in tensors_in(run())]
                return [
                    [a - b for a, b in zip(self._state()[:count], before, strict=False)],
                    *outputs,
                ]

        def eagerly() -> Any:
            return self._eagerly(map_tensors(torch.clone, batch))

        runs = [
            effects(run)
            for run in (lambda: self._replay(graph, tensors_in(batch)), eagerly, eagerly)
        ]
        return all(replay.agrees(*parts) for parts in zip(*runs, strict=False))


class _Graph:
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        self.inputs = inputs
        self.outputs: Any = None
        self.run: Callable[[], Any] = lambda: None
        self.kept: list[Any] = []
        self.replays = self.next_check = 0


def _has_rate(group: dict[str, Any]) -> bool:
    """Whether the optimizer can read this group's rate from a tensor that we keep."""
    return bool(group.get("capturable") or group.get("fused")) and isinstance(group["lr"], float)


def _warn(reason: str) -> None:
    warnings.warn(f"The step runs eagerly, not as a CUDA graph: {reason}.", stacklevel=4)
