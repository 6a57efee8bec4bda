"""Keeps running means on the device, so that the host never waits for one."""

import torch

Number = torch.Tensor | float


class RunningMeans:
    """Weighted means by name. Only `read` waits for the device.

    means.add(loss=loss, weight=tokens)
    print(means.read()["loss"])
    """

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Number, Number]] = {}

    def add(self, *, weight: Number = 1, **values: Number) -> None:
        """Each value is a mean over `weight` things. A tensor of several counts as its mean."""
        weight = _exact(weight)
        for name, value in values.items():
            total, count = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + _exact(value) * weight, count + weight

    def read(self, *, reset: bool = True, all_ranks: bool = False) -> dict[str, float]:
        """The means since the last reset, and under "weight" the largest sum of weights.

        With `all_ranks`, every rank must call this, having added the same names.
        """
        names = sorted(self._sums)
        parts = [part for name in names for part in self._sums[name]]
        if not parts:
            return {}
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        like = max(
            tensors, key=lambda each: each.device.type != "cpu", default=torch.zeros(()).double()
        )
        sums = torch.stack(
            [torch.as_tensor(part, dtype=like.dtype).to(like.device) for part in parts]
        )
        if all_ranks and torch.distributed.is_available() and torch.distributed.is_initialized():
            sums = sums.cuda() if torch.distributed.get_backend() == "nccl" else sums
            torch.distributed.all_reduce(sums)
        if reset:
            self._sums = {}
        pairs = dict(zip(names, sums.view(-1, 2).tolist(), strict=True))
        means = {name: total / count for name, (total, count) in pairs.items() if count}
        return means | {"weight": max(count for _, count in pairs.values())}


def _exact(number: Number) -> Number:
    """Sums in a 16-bit type would stop growing after a few hundred steps."""
    if not isinstance(number, torch.Tensor):
        return float(number)
    widened = number.detach().to(torch.float32 if number.is_mps else torch.float64)
    return widened.mean() if widened.dim() else widened
