"""A small GPT-2 under the Hugging Face Trainer, counted in updates, with a warm-up."""

import time

import data
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(data.SEED)
train, valid = map(torch.tensor, data.text_windows(20000, 12))
model = GPT2LMHeadModel(GPT2Config(vocab_size=128, n_positions=12, n_embd=32, n_layer=2, n_head=2))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    learning_rate=0.0005,
    max_steps=4000,
    warmup_steps=200,
    logging_steps=1000,
    save_strategy="no",
    disable_tqdm=True,
    seed=data.SEED,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": n, "labels": n} for n in train])
began_s = time.perf_counter()
trainer.train()
valid = valid.to(model.device)
data.report(began_s, lambda: model.eval()(valid, labels=valid).loss.item())
