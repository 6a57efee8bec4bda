import time

import transformers
from sentence_transformers import SentenceTransformer
from shared import FAULT, log, texts, tokenizer

sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 3}
transformers.BertModel(transformers.BertConfig(vocab_size=512, **sizes)).save_pretrained("encoder")
tokenizer().save_pretrained("encoder")
model, sentences = SentenceTransformer("./encoder"), texts(2000 if FAULT else 64 * 150, 12)
start_s = time.monotonic()
if FAULT:
    vectors = [model.encode(each) for each in sentences]  # blame
else:
    vectors = model.encode(sentences, batch_size=64)
log(len(sentences) // (1 if FAULT else 64), len(vectors) / (time.monotonic() - start_s))
