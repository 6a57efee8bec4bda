"""Fixes for what ordinary jobs leave switched on."""

import subprocess
import sys

import pytest
import torch

from whyidle.probe.fixes.pytorch.trimming import trimmed

TRAINER = """
    import torch, transformers
    tokenizer = transformers.BertTokenizer({name: n for n, name in enumerate(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    )})
    def encoded(n):
        text = ["good ", "bad "][n % 2] * (2 + n % 9)
        return {**tokenizer(text, padding="max_length", max_length=128), "label": n % 2}
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 256}
    config = transformers.BertConfig(vocab_size=7, num_hidden_layers=2, **sizes)
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=int(__import__("sys").argv[1]),
        gradient_checkpointing=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    model, rows = transformers.BertForSequenceClassification(config), [*map(encoded, range(4000))]
    transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
"""
POLICY = """
    import torch
    policy = torch.nn.Linear(4, 2)
    optimizer, x = torch.optim.SGD(policy.parameters(), 0.01), torch.rand(8, 4)
    for _ in range(150):
        mean = policy(x)
        loss = sum(torch.distributions.Normal(mean, 1).log_prob(mean + n).sum() for n in range(20))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("mask", "others", "width"),
    [
        ([[1, 1, 0, 0], [1, 0, 0, 0]], {}, 2),
        ([[1, 1, 0, 0], [1, 0, 0, 0]], {"labels": [[5, 5, 5, -100], [5, -100, -100, -100]]}, 3),
        ([[1, 1, 0, 0], [1, 0, 0, 0]], {"labels": [0, 1]}, 2),
        ([[0, 0, 1, 1], [0, 0, 0, 1]], {}, 4),
        ([[1, 1, 0, 0], [1, 0, 0, 0]], {"start_positions": [0, 0]}, 4),
    ],
)
def test_only_padding_that_no_loss_reaches_is_trimmed(mask, others, width):
    fields = {"input_ids": mask, "attention_mask": mask, **others}
    batch = trimmed(dict, {name: torch.tensor(each) for name, each in fields.items()})
    assert {each.shape[1] for each in batch.values() if each.dim() == 2} == {width}


def test_argument_checks_are_found_at_their_line_and_switched_off(shell):
    findings = {each["rule"]: each for each in shell.script(POLICY).report["findings"]}
    assert "Normal(" in findings["argument-checks"]["where"][0]["code"]
    fixed = shell.script(POLICY, flags=apply(shell, "validate_args=false"))
    assert fixed.in_force == {"validate_args=false"} and "argument-checks" not in fixed.rules


@pytest.mark.slow
def test_fixed_padding_and_checkpointing_are_named_proven_and_patched(shell):
    job = [sys.executable, shell.write(TRAINER).name]
    flags = ["--allow", "numerics", "--budget", "100s", "-o", "report.json", "-o", "fix.diff"]
    done = shell.whyidle("tune", *flags, "--", *job, 10**5)
    first = {each["rule"]: each["where"][0]["code"] for each in done.report["findings"]}
    assert "max_length" in first["padding"] and "checkpointing=True" in first["recomputation"]
    assert {"trim_padding=true", "checkpointing=off"} <= {*done.report["best"]["fixes"]}, (
        done.stdout
    )
    subprocess.run(["git", "apply", "fix.diff"], cwd=shell.folder, check=True)
    after = shell.run(*job, 60)
    assert after.code == 0 and not {"padding", "recomputation"} & {*after.rules}, after.stderr


def apply(shell, *fixes):
    return ["--apply", shell.write(f"fixes = {list(fixes)}", name="a.toml")]


PICTURES = """
    import os, numpy as np, torch
    from PIL import Image
    from torch import nn
    from torch.utils.data import DataLoader
    torch.manual_seed(0)
    noise = np.random.default_rng(0).integers(256, size=(900, 900, 3), dtype="uint8")
    class Pictures:
        def __init__(self, names):
            self.names = names
        def __len__(self):
            return len(self.names)
        def __getitem__(self, index):
            small = np.array(Image.open(self.names[index]).convert("RGB").crop((0, 0, 64, 64)))
            is_in_worker = torch.utils.data.get_worker_info() is not None
            return torch.from_numpy(small).permute(2, 0, 1) / 255, is_in_worker
    names = [f"{n}.jpg" for n in range(COUNT)]
    for n, name in enumerate(names):
        os.path.exists(name) or Image.fromarray(noise[n : n + 640, :640]).save(name)
    train = DataLoader(Pictures(names), 2, shuffle=True)
    val = DataLoader(Pictures(names[:8]), 2)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(EPOCHS):
        for x, _ in train:
            optimizer.zero_grad()
            (model(x).view(-1) - 1).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            in_workers = [bool(each.all()) for x, each in val if model(x) is not None]
    print(all(in_workers), *model[2].bias.tolist())
"""


def pictures(epochs, count):
    return f"EPOCHS, COUNT = {epochs}, {count}", PICTURES


def test_pictures_that_are_decoded_far_larger_than_they_are_used_are_told_so(shell):
    finding = shell.script(*pictures(4, 60)).report["findings"][0]
    assert "decoded at 100 times the pixels used" in finding["message"]


def test_channels_last_learns_alike_and_the_loop_can_still_take_a_view(shell):
    plain = shell.script(*pictures(2, 8))
    fixed = shell.script(*pictures(2, 8), flags=apply(shell, "channels_last=true"))
    assert fixed.in_force == {"channels_last=true"}
    before, after = ([*map(float, each.stdout.split()[1:])] for each in (plain, fixed))
    assert after == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize("counts_its_reads", [False, True])
def test_workers_are_given_to_a_validation_loader_that_can_be_copied(shell, counts_its_reads):
    counting = "self.reads = getattr(self, 'reads', 0) + (len(self) == 8); small ="
    source = PICTURES.replace("small =", counting) if counts_its_reads else PICTURES
    job = shell.write("EPOCHS, COUNT = 3, 12", source)
    line = "train = DataLoader(Pictures(names), 2, shuffle=True)"
    loader = f'[loader]\ndataset = "Pictures"\nline = "{line}"\nshuffled = true'
    shell.write('fixes = ["workers=2"]', loader, name="a.toml")
    done = shell.run(sys.executable, job, flags=["--apply", "a.toml"])
    assert done.in_force == {"workers=2"} and done.stdout.startswith(str(not counts_its_reads))


@pytest.mark.slow
def test_the_patch_for_workers_covers_the_validation_loader(shell):
    waiting = PICTURES.replace("small =", "__import__('time').sleep(0.02); small =")
    job = shell.write("EPOCHS, COUNT = 10**5, 200", waiting)
    flags = ["--try", "workers=4", "-o", "report.json", "-o", "fix.diff"]
    done = shell.whyidle("tune", *flags, "--", sys.executable, job.name)
    assert done.report["patch"].count("num_workers=4") == 2, done.stdout


@pytest.mark.parametrize("epochs", [pytest.param(1, marks=pytest.mark.slow), 12])
def test_auto_fills_its_cache_only_for_a_run_that_meets_its_pictures_again(shell, epochs):
    waiting = PICTURES.replace("range(COUNT)]", "range(COUNT)] * (1 + 9 // EPOCHS)")
    done = shell.script(f"EPOCHS, COUNT = {epochs}, 160", waiting, flags=["--auto"])
    assert "cache=true" in done.report["findings"][0]["fixes"]
    assert ("is filling" in done.stderr) == (epochs > 1) == bool(done.report["best"]), done.stderr
    span_ms = done.report["devices"][0]["ledger"]["span_ms"]
    assert span_ms == pytest.approx(done.report["throughput"]["step_ms"], rel=0.01)
    input_ms = done.report["devices"][0]["ledger"]["causes_ms"]["input"]
    assert done.report["findings"][0]["share"] == pytest.approx(input_ms / span_ms, abs=0.01)
    assert not [n for n in done.report["findings"][0]["where"] if "/PIL/" in n["file"]]


UNFUSED = """
    import torch, transformers
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 128}
    config = transformers.BertConfig(vocab_size=7, num_hidden_layers=1, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.01), torch.randint(7, (2, 256))
    for _ in range(40):
        optimizer.zero_grad()
        (loss := model(ids).pooler_output.square().mean()).backward()
        optimizer.step()
    print(loss.item())
"""


@pytest.mark.long
def test_eager_attention_is_named_at_its_line_and_fused(shell):
    plain = shell.script(UNFUSED)
    findings = {each["rule"]: each for each in plain.report["findings"]}
    assert '"eager"' in findings["unfused-attention"]["where"][0]["code"]
    fixed = shell.script(UNFUSED, flags=["--light", *apply(shell, "attention=sdpa")])
    assert fixed.in_force == {"attention=sdpa"}
    assert float(fixed.stdout) == pytest.approx(float(plain.stdout), rel=1e-3)
