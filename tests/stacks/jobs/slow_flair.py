import runpy
import time

from flair.datasets.document_classification import ClassificationDataset

read = ClassificationDataset.__getitem__


def read_remotely(dataset, index):
    time.sleep(0.02)  # blame
    return read(dataset, index)


ClassificationDataset.__getitem__ = read_remotely
runpy.run_path("train.py")
