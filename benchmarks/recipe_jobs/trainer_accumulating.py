"""A small Llama under the Hugging Face Trainer, counted in epochs, which accumulates gradients."""

import time

import data
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(data.SEED)
train, valid = map(torch.tensor, data.text_windows(12000, 10))
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=8,
    learning_rate=0.005,
    num_train_epochs=2,
    lr_scheduler_type="cosine",
    save_strategy="no",
    disable_tqdm=True,
    seed=data.SEED,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": n, "labels": n} for n in train])
began_s = time.perf_counter()
trainer.train()
valid = valid.to(model.device)
data.report(began_s, lambda: model.eval()(valid, labels=valid).loss.item())
