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
    fixed = shell.script(
        POLICY, flags=["--apply", shell.write('fixes = ["validate_args=false"]', name="a.toml")]
    )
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
