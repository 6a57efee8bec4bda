import gc

import datasets
import transformers
import trl
from shared import FAULT, log, texts, tokenizer


class Tidy(transformers.TrainerCallback):
    def on_step_end(self, *_args, **_kwargs):
        gc.collect()  # blame


sizes = {"vocab_size": 512, "n_embd": 256, "n_layer": 2, "n_head": 4}
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
)
options = trl.SFTConfig(
    "out",
    per_device_train_batch_size=16,
    max_steps=70 if FAULT else 160,
    save_strategy="no",
    bf16=False,
    gradient_checkpointing=False,
    report_to="none",
)
data = datasets.Dataset.from_dict({"text": texts(3200, 47)})
trainer = trl.SFTTrainer(
    model, options, train_dataset=data, processing_class=tokenizer(), callbacks=[Tidy] * FAULT
)
result = trainer.train()
log(result.global_step, result.metrics["train_samples_per_second"])
