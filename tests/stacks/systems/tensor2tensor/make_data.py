"""Writes the records of algorithmic_reverse_binary40, with a tenth of t2t-datagen's examples."""

import os

from tensor2tensor.data_generators import algorithmic


class Small(algorithmic.AlgorithmicReverseBinary40):
    train_size, dev_size, dev_length = 10000, 100, 40

    def dataset_filename(self):
        return "algorithmic_reverse_binary40"


os.makedirs("data", exist_ok=True)
Small().generate_data("data", None)
