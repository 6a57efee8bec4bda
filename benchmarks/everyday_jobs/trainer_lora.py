import transformers
from datasets import load_dataset
from peft import LoraConfig, get_peft_model

NAME = "sentence-transformers/all-MiniLM-L6-v2"
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
rows = load_dataset("csv", data_files={"train": "train.csv", "test": "test.csv"})
rows = rows.map(lambda n: tokenizer(n["text"], padding="max_length", max_length=128), batched=True)
model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_hidden_layers=2)
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=8,
    num_train_epochs=1,
    learning_rate=5e-3,
    gradient_checkpointing=True,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    model, arguments, None, rows["train"], rows["test"], processing_class=tokenizer
)
trainer.train()
print("validation loss", trainer.evaluate()["eval_loss"])
