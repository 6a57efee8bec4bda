"""A multi-label GRU classifier for files in fastText's format, as in flair's case."""

from pathlib import Path

import numpy as np
import torch
from shared import course, text
from shared.training import DEVICE, ON_GPU, fast_step, plain_step, train
from torch import nn
from torch.utils.data import DataLoader

from whyidle.feed import Prefetch, TokenBatchSampler


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(len(vocabulary), width // 2)
        self.read = nn.GRU(width // 2, width, batch_first=True)
        self.choose = nn.Linear(width, len(labels))
        nn.init.constant_(self.choose.bias, -3)  # Most labels are absent from most texts.

    def score(self, vectors: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        return self.choose(self.read(vectors)[0].masked_fill(~real[..., None], -1).amax(1))

    def forward(self, texts, wanted):
        if torch.is_tensor(texts):
            vectors, real = self.embed(texts), texts != text.PAD
        else:
            vectors, real = self.embed_word_by_word(texts)
            wanted = [torch.tensor([float(each in own) for each in labels]) for own in wanted]
            wanted = torch.cat([each.to(DEVICE)[None] for each in wanted])
        loss = nn.functional.binary_cross_entropy_with_logits(self.score(vectors, real), wanted)
        return loss, real.sum()

    def embed_word_by_word(self, texts: list[list[str]]):
        """Each token is an object with an embedding of its own, and a text is a list of them."""
        ids = torch.tensor([each for words in texts for each in vocabulary.encode(words)])
        tokens, rows = iter(self.embed(ids.to(DEVICE)).unbind()), []
        for words in texts:
            rows.append(torch.cat([next(tokens).unsqueeze(0) for _ in words]))
        lengths = torch.tensor([len(words) for words in texts], device=DEVICE)
        vectors = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return vectors, torch.arange(vectors.shape[1], device=DEVICE) < lengths[:, None]


def as_tensors(examples: list, max_tokens: int) -> DataLoader:
    """Words and labels are looked up once, before training."""
    ids = [np.array(vocabulary.encode(words)) for words, _ in examples]
    wanted = torch.tensor([[float(each in own) for each in labels] for _, own in examples])
    sampler = TokenBatchSampler(list(map(len, ids)), max_tokens, pad_to_multiple=8 if ON_GPU else 1)

    def collate(rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(sampler.pad([ids[row] for row in rows])), wanted[rows]

    return DataLoader(range(len(ids)), batch_sampler=sampler, collate_fn=collate)


def as_reported():
    batches = DataLoader(
        examples, 32, shuffle=True, collate_fn=lambda rows: list(zip(*rows, strict=True))
    )
    return batches, plain_step(model, rate=2e-3)


def tuned():
    batches = as_tensors(examples, max_tokens=4096 if ON_GPU else 1024)
    return Prefetch(batches, DEVICE), fast_step(model, rate=3e-3)


@torch.no_grad()
def predict(line: str) -> str:
    ids = torch.tensor([vocabulary.encode(text.words(line)) or [text.UNKNOWN]], device=DEVICE)
    scores, best = (
        model.score(model.embed(ids), ids != text.PAD)[0].sigmoid().topk(min(3, len(labels)))
    )
    return " ".join(
        f"{text.LABEL}{labels[n]} {score:.2f}" for n, score in zip(best, scores, strict=True)
    )


parser = course.options(__doc__)
parser.add_argument("--file", type=Path, help="lines such as: __label__a __label__b some text")
parser.add_argument(
    "--predict", nargs="*", default=[], metavar="TEXT", help="label these at the end"
)
options = parser.parse_args()
examples, kept = text.held_out(
    text.read_labelled(options.file) if options.file else text.built_in_labelled()
)
vocabulary = text.Vocabulary((words for words, _ in examples), 20000)
labels = sorted({label for _, own in examples for label in own})
model = Classifier(options.width or (512 if ON_GPU else 128)).to(DEVICE)
train(options, model, *(tuned() if options.tuned else as_reported()), list(as_tensors(kept, 4096)))
for line in options.predict or [" ".join(words) for words, _ in kept[:3]]:
    print(f"{predict(line)}   {line}")
