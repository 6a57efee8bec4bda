"""The fixes for ordinary jobs, beside CUDA."""

import json

import pytest

pytestmark = pytest.mark.gpu

PICTURES = """
    import numpy as np, torch
    from PIL import Image
    from torch import nn
    torch.manual_seed(0)
    noise = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype="uint8")
    for n, each in enumerate(noise):
        Image.fromarray(each).save(f"{n}.png")
    def read(numbers):
        pictures = np.stack([np.array(Image.open(f"{n}.png")) for n in numbers])
        return torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous() / 255
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 3)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(4):
        for x in torch.utils.data.DataLoader(range(24), 4, collate_fn=read):
            optimizer.zero_grad()
            guess = torch.distributions.Normal(model(x.cuda()).view(-1), 1)
            (loss := -guess.log_prob(torch.ones(1).cuda()).mean()).backward()
            optimizer.step()
    print(loss.item())
"""
SENTENCES = """
    import torch, transformers
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    drops = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=7, num_hidden_layers=1, **sizes, **drops)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_config(config, attn_implementation="eager").cuda()
    model.gradient_checkpointing_enable()
    masks = (torch.arange(32) < torch.randint(2, 9, (96, 1))).long()
    rows = [dict(input_ids=n * (1 + n.sum() % 6), attention_mask=n, labels=n[3]) for n in masks]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(rows, 4):
        optimizer.zero_grad()
        (loss := model(**{name: each.cuda() for name, each in batch.items()}).loss).backward()
        optimizer.step()
    print(loss.item())
"""


@pytest.mark.parametrize(
    ("job", "fixes"),
    [
        (PICTURES, ["cache=true", "channels_last=true", "validate_args=false"]),
        (SENTENCES, ["trim_padding=true", "checkpointing=off", "attention=sdpa"]),
    ],
    ids=["pictures", "sentences"],
)
def test_they_take_effect_and_the_loss_stays(shell, job, fixes):
    shell.write(f"fixes = {json.dumps(fixes)}", name="whyidle.toml")
    plain, fixed = (shell.script(job, flags=["--light", *n]) for n in ([], ["--apply", "."]))
    assert fixed.in_force == set(fixes), fixed.stderr
    assert float(fixed.stdout) == pytest.approx(float(plain.stdout), rel=2e-3)
