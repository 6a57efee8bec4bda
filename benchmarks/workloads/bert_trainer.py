"""The Hugging Face tutorial: BERT-base classifies short texts, padded to 256, in float32."""

import sys

import numpy as np
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

DYNAMIC, BF16 = "--dynamic" in sys.argv, "--bf16" in sys.argv
rng = np.random.default_rng(0)
rows = [
    rng.integers(1000, 30000, n).tolist()
    for n in rng.lognormal(3.2, 0.5, 40000).astype(int).clip(4, 256)
]
data = [{"input_ids": row, "labels": row[0] % 2} for row in rows]


def collate(examples):
    width = max(len(each["input_ids"]) for each in examples) if DYNAMIC else 256
    ids = torch.tensor(
        [each["input_ids"] + [0] * (width - len(each["input_ids"])) for each in examples]
    )
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": torch.tensor([each["labels"] for each in examples]),
    }


with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = BertForSequenceClassification(BertConfig())
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=32,
    bf16=BF16,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=data, data_collator=collate).train()
