"""An LSTM translator with attention at a batch of four sentences, as in OpenNMT-py's case."""

from shared import translation
from shared.training import DEVICE, ON_GPU, fast_step, plain_step, train
from torch.utils.data import DataLoader


def as_reported():
    batches = DataLoader(corpus.pairs, batch_size=4, shuffle=True, collate_fn=translation.pad_pairs)
    return batches, plain_step(model, rate=1e-3)


def tuned():
    batches = corpus.token_batches(options.max_tokens or (4096 if ON_GPU else 1024))
    return batches, fast_step(model, rate=3e-3)


options = translation.options(__doc__)
corpus = translation.Corpus(options)
width = options.width or (512 if ON_GPU else 128)
model = translation.AttentionTranslator(corpus, width, "LSTM").to(DEVICE)
train(options, model, *(tuned() if options.tuned else as_reported()), corpus.held_out)
