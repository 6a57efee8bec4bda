"""A multi-label GRU classifier on flair 0.15.1, with local word vectors."""

import argparse

from flair.datasets import ClassificationCorpus
from flair.embeddings import DocumentRNNEmbeddings, WordEmbeddings
from flair.models import TextClassifier
from flair.trainers import ModelTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--storage", default="gpu")
parser.add_argument("--memory-mode", default="partial")  # Or full, or disk.
options = parser.parse_args()
corpus = ClassificationCorpus(
    "data",
    label_type="topic",
    train_file="train.txt",
    dev_file="dev.txt",
    test_file="test.txt",
    memory_mode=options.memory_mode,
)
labels = corpus.make_label_dictionary(label_type="topic")
embeddings = DocumentRNNEmbeddings(
    [WordEmbeddings("data/vectors.gensim")],
    hidden_size=512,
    reproject_words=True,
    reproject_words_dimension=256,
)
model = TextClassifier(embeddings, label_type="topic", label_dictionary=labels, multi_label=True)
ModelTrainer(model, corpus).train(
    "out",
    embeddings_storage_mode=options.storage,
    learning_rate=0.1,
    mini_batch_size=options.batch,
    anneal_factor=0.5,
    patience=5,
    max_epochs=options.epochs,
)
