"""LoRA on a 1.1B Llama in bf16: one sequence at a time, accumulation and checkpointing."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

BATCH = 4 if "--whole-batch" in sys.argv else 1
config = LlamaConfig(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16()
model = get_peft_model(
    model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(5, 2000, (4000, 256))]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=4 // BATCH,
    bf16=True,
    gradient_checkpointing="--no-checkpointing" not in sys.argv,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=data).train()
