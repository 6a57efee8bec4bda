"""A Transformer on batches of tokens, as in tensor2tensor's case: one process, whatever the GPUs.

Tuned, it is meant for: torchrun --nproc-per-node gpu transformer.py --tuned
"""

import os

import torch
from shared import text, translation
from shared.training import DEVICE, ON_GPU, fast_step, plain_step, train
from torch import distributed, nn
from torch.utils.data import DataLoader

from whyidle.feed import TokenBatchSampler


class Transformer(nn.Module):
    def __init__(self, corpus: translation.Corpus, width: int, layers: int) -> None:
        super().__init__()
        self.read = nn.Embedding(len(corpus.source), width)
        self.write = nn.Embedding(len(corpus.target), width)
        self.place = nn.Embedding(2 * text.LONGEST_SENTENCE, width)
        sizes = {"nhead": 4, "dim_feedforward": 4 * width, "dropout": 0.0}
        form = {"batch_first": True, "norm_first": True}
        encoder, decoder = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
        self.encoder = nn.ModuleList(encoder(width, **sizes, **form) for _ in range(layers))
        self.decoder = nn.ModuleList(decoder(width, **sizes, **form) for _ in range(layers))
        self.choose = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(corpus.target)))

    def forward(self, source: torch.Tensor, target: torch.Tensor):
        padding, length = source == text.PAD, target.shape[1]
        memory = self.read(source) + self.place.weight[: source.shape[1]]
        for layer in self.encoder:
            memory = layer(memory, src_key_padding_mask=padding)
        future = torch.ones(length, length, dtype=torch.bool, device=target.device).triu(1)
        hidden = self.write(translation.shifted(target)) + self.place.weight[:length]
        for layer in self.decoder:
            hidden = layer(
                hidden, memory, future, memory_key_padding_mask=padding, tgt_is_causal=True
            )
        return translation.loss_and_tokens(self.choose(hidden), target)


def as_reported():
    boundaries = sorted({int(8 * 1.1**power) for power in range(24)})
    sampler = TokenBatchSampler(corpus.lengths, max_tokens, boundaries=boundaries)
    batches = DataLoader(corpus.pairs, batch_sampler=sampler, collate_fn=translation.pad_pairs)
    return batches, plain_step(model, rate)


def tuned():
    trained, ranks = model, int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        if ON_GPU:
            torch.cuda.set_device(DEVICE)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if ON_GPU else "gloo")
        trained = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    # The budget is for each GPU. The batch grows with their number, and so must the rate.
    return corpus.token_batches(max_tokens), fast_step(trained, rate * ranks**0.5)


options = translation.options(__doc__)
corpus = translation.Corpus(options)
max_tokens, rate = options.max_tokens or (4096 if ON_GPU else 1024), 5e-4 if ON_GPU else 2e-3
width = options.width or (512 if ON_GPU else 64)
model = Transformer(corpus, width, layers=6 if ON_GPU else 2).to(DEVICE)
train(options, model, *(tuned() if options.tuned else as_reported()), corpus.held_out)
if distributed.is_initialized():
    distributed.destroy_process_group()
