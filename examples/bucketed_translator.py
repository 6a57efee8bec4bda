"""A GRU translator with attention, on 16 sentences from one of five buckets: seq2seq's case."""

import bisect
import random

from shared import translation
from shared.training import DEVICE, ON_GPU, fast_step, plain_step, train
from torch.utils.data import DataLoader

BOUNDARIES = [10, 20, 30, 40]


class Buckets:
    """Each bucket is a queue, which gives a batch whenever it is full."""

    def __iter__(self):
        queues = [[] for _ in range(len(BOUNDARIES) + 1)]
        for index in random.sample(range(len(corpus.pairs)), len(corpus.pairs)):
            queue = queues[bisect.bisect(BOUNDARIES, max(corpus.lengths[index]))]
            queue.append(index)
            if len(queue) == 16:
                yield queue.copy()
                queue.clear()
        yield from filter(None, queues)


def as_reported():
    batches = DataLoader(corpus.pairs, batch_sampler=Buckets(), collate_fn=translation.pad_pairs)
    return batches, plain_step(model, rate=1.5e-3)


def tuned():
    batches = corpus.token_batches(options.max_tokens or (4096 if ON_GPU else 384))
    return batches, fast_step(model, rate=3e-3)


random.seed(0)
options = translation.options(__doc__)
corpus = translation.Corpus(options)
width = options.width or (512 if ON_GPU else 128)
model = translation.AttentionTranslator(corpus, width, "GRU").to(DEVICE)
train(options, model, *(tuned() if options.tuned else as_reported()), corpus.held_out)
