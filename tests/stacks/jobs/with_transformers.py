import time

import datasets
import transformers
from shared import FAULT, log, texts, tokenizer

words = tokenizer()


def encode(rows):
    time.sleep(0.1 * FAULT)  # blame
    return {**words(rows["text"]), "labels": rows["label"]}


data = datasets.Dataset.from_dict({"text": texts(2000, 48), "label": [0, 1] * 1000})
sizes = {"vocab_size": 512, "dim": 256, "hidden_dim": 1024, "n_layers": 2, "n_heads": 4}
model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
options = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    max_steps=80 if FAULT else 200,
    save_strategy="no",
    remove_unused_columns=False,
    report_to="none",
)
collate = transformers.DataCollatorWithPadding(words)
result = transformers.Trainer(model, options, collate, data.with_transform(encode)).train()
log(result.global_step, result.metrics["train_samples_per_second"])
