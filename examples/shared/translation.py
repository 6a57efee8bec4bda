"""The data of the three translators, and the parts of the two recurrent ones."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from shared import course, text
from shared.training import DEVICE, ON_GPU
from whyidle.feed import Prefetch, TokenBatchSampler

VOCABULARY = 2000


def options(description: str) -> argparse.Namespace:
    parser = course.options(description)
    parser.add_argument("--source", type=Path, help="one sentence a line")
    parser.add_argument("--target", type=Path, help="their translations, line for line")
    parser.add_argument("--max-tokens", type=int, help="in a batch, on each GPU")
    chosen = parser.parse_args()
    if bool(chosen.source) != bool(chosen.target):
        parser.error("give both --source and --target, or neither")
    return chosen


class Corpus:
    def __init__(self, options: argparse.Namespace) -> None:
        pairs = (
            text.read_pairs(options.source, options.target)
            if options.source
            else text.built_in_pairs()
        )
        self.source, self.target = (
            text.Vocabulary(side, VOCABULARY) for side in zip(*pairs, strict=True)
        )
        self.pairs, kept = text.held_out(
            [
                (
                    np.array(self.source.encode(left)),
                    np.array([*self.target.encode(right), text.END]),
                )
                for left, right in pairs
            ]
        )
        self.lengths = [(len(left), len(right)) for left, right in self.pairs]
        kept.sort(key=lambda pair: len(pair[0]))
        self.held_out = [pad_pairs(kept[start : start + 64]) for start in range(0, len(kept), 64)]

    def token_batches(self, max_tokens: int) -> Prefetch:
        """On a GPU each shape costs a graph, so lengths are rounded up there."""
        try:
            sampler = TokenBatchSampler(
                self.lengths, max_tokens, pad_to_multiple=8 if ON_GPU else 1
            )
        except ValueError as error:
            sys.exit(str(error))

        def collate(pairs: list) -> list[torch.Tensor]:
            return [torch.from_numpy(sampler.pad(side)) for side in zip(*pairs, strict=True)]

        return Prefetch(DataLoader(self.pairs, batch_sampler=sampler, collate_fn=collate), DEVICE)


def pad_pairs(pairs: list) -> list[torch.Tensor]:
    sides = zip(*pairs, strict=True)
    return [nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, side)), True) for side in sides]


def shifted(target: torch.Tensor) -> torch.Tensor:
    """What the decoder has seen when it must give each token."""
    return nn.functional.pad(target[:, :-1], (1, 0), value=text.START)


def loss_and_tokens(
    logits: torch.Tensor, target: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    loss = nn.functional.cross_entropy(
        logits.flatten(0, 1), target.flatten(), ignore_index=text.PAD
    )
    return loss, (target != text.PAD).sum()


class AttentionTranslator(nn.Module):
    """A recurrent encoder, and a decoder that attends to it and is fed what it found."""

    def __init__(self, corpus: Corpus, width: int, kind: str) -> None:
        super().__init__()
        self.read = nn.Embedding(len(corpus.source), width)
        self.write = nn.Embedding(len(corpus.target), width)
        self.encoder = getattr(nn, kind)(width, width, batch_first=True)
        self.decoder = getattr(nn, f"{kind}Cell")(2 * width, width)
        self.combine = nn.Linear(2 * width, width)
        self.choose = nn.Linear(width, len(corpus.target))

    def forward(self, source: torch.Tensor, target: torch.Tensor):
        embedded = self.read(source)
        memory = self.encoder(embedded)[0] + embedded
        blocked = (source == text.PAD)[:, None] * -1e4
        state, found, outputs = None, torch.zeros_like(memory[:, 0]), []
        for token in self.write(shifted(target)).unbind(1):
            state = self.decoder(torch.cat([token, found], 1), state)
            query = state[0] if isinstance(state, tuple) else state
            attention = torch.baddbmm(blocked, query[:, None], memory.mT).softmax(2)
            found = self.combine(torch.cat([query, (attention @ memory)[:, 0]], 1)).tanh()
            outputs.append(found)
        return loss_and_tokens(self.choose(torch.stack(outputs, 1)), target)
