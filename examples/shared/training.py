"""The loop of the four PyTorch trainers. A model takes a batch, and gives its loss and tokens."""

import argparse
import itertools
import os
from collections.abc import Callable, Iterable

import torch
from torch import distributed, nn

from shared.course import Course
from whyidle.feed import GraphedStep, RunningMeans

ON_GPU = torch.cuda.is_available()
DEVICE = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else torch.device("cpu")
)
# Ranks must agree on when to validate, which is a wait. So they confer only this often.
STEPS_BETWEEN_CONFERRING = 8

torch.manual_seed(0)


def step_of(model: nn.Module, optimizer: torch.optim.Optimizer, bf16: bool = False) -> Callable:
    def step(*batch):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss, tokens = model(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        return loss.detach(), tokens

    return step


def plain_step(model: nn.Module, rate: float) -> Callable:
    """As the reported systems do it: each batch is moved, and each loss is read, at once."""
    step = step_of(model, torch.optim.Adam(model.parameters(), rate))

    def moved(*batch):
        loss, tokens = step(*(x.to(DEVICE) if torch.is_tensor(x) else x for x in batch))
        return loss.item(), int(tokens)

    return moved


def fast_step(model: nn.Module, rate: float) -> Callable:
    """A fused optimizer; and on a GPU, bf16 where there is any, and one CUDA graph a shape."""
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    has_bf16 = ON_GPU and torch.cuda.get_device_capability(DEVICE) >= (8, 0)
    step = step_of(model, optimizer, has_bf16)
    # DistributedDataParallel has bookkeeping of its own in each step, which a graph would skip.
    return (
        GraphedStep(step, model, optimizer) if ON_GPU and not distributed.is_initialized() else step
    )


def train(
    options: argparse.Namespace, model: nn.Module, batches: Iterable, step: Callable, held_out: list
) -> None:
    @torch.no_grad()
    def validation_loss() -> float:
        model.eval()
        means = RunningMeans()
        for batch in held_out:
            loss, tokens = model(*(each.to(DEVICE) for each in batch))
            means.add(loss=loss, weight=tokens)
        model.train()
        return means.read()["loss"]

    together = distributed.is_initialized()
    course, means = Course(options, not together or distributed.get_rank() == 0), RunningMeans()
    for number, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(batches)), 1):
        loss, tokens = step(*batch)
        means.add(loss=loss, weight=tokens)
        if together and number % STEPS_BETWEEN_CONFERRING:
            continue
        if _for_any_rank(course.is_validation_due()):
            course.validate(means.read(all_ranks=True)["weight"], validation_loss)
            if _for_any_rank(course.is_over):
                break


def _for_any_rank(answer: bool) -> bool:
    if not distributed.is_initialized():
        return answer
    answers = torch.tensor(int(answer))
    distributed.all_reduce(answers)
    return bool(answers)
