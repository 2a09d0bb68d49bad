"""A script of one's own, with its model and data fixed: `python -m examples.train fit --model.layers 2`."""

from examples.language_models import DenseLM
from examples.text_data import TextData
from lightning_swap import SwapCLI

if __name__ == "__main__":
    SwapCLI(DenseLM, TextData, trainer_defaults={"max_steps": 100})
