"""A text file, cut into windows of tokens."""

from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from examples.workers import default_workers


class TextData(L.LightningDataModule):
    """Batches of token ids, shaped (batch_size, sequence_length). The last twentieth of the text is held out.

    Args:
        path: A UTF-8 text file. By default, the reference manual that comes with Python.
        tokenizer: The name or folder of a Hugging Face tokenizer. By default, each byte is a token.
        sequence_length: Tokens in a window.
        batch_size: Windows in a micro-batch, on each rank.
        num_workers: By default, this rank's share of the usable cores, at most 32.
    """

    def __init__(
        self,
        path: str | None = None,
        tokenizer: str | None = None,
        sequence_length: int = 128,
        batch_size: int = 8,
        num_workers: int | None = None,
    ) -> None:
        super().__init__()
        self.path, self.tokenizer = path, tokenizer
        self.sequence_length, self.batch_size, self.num_workers = sequence_length, batch_size, num_workers

    def setup(self, stage: str) -> None:
        tokens = self._tokenize(self._read())
        count = len(tokens) // self.sequence_length
        if count < 2:
            raise ValueError(f"{self.path} has {len(tokens)} tokens, too few for two windows. Lower sequence_length.")
        windows = tokens[: count * self.sequence_length].view(count, -1)
        held_out = max(count // 20, 1)
        self.training, self.held_out = windows[:-held_out], windows[-held_out:]

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.training, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.held_out)

    def test_dataloader(self) -> DataLoader:
        return self._loader(self.held_out)

    def predict_dataloader(self) -> DataLoader:
        return self._loader(self.held_out)

    def _read(self) -> str:
        if self.path is None:
            return "\n".join(topics.values())
        try:
            return Path(self.path).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from error

    def _tokenize(self, text: str) -> Tensor:
        if self.tokenizer is None:
            return torch.tensor(list(text.encode()), dtype=torch.long)
        from transformers import AutoTokenizer

        return torch.tensor(AutoTokenizer.from_pretrained(self.tokenizer)(text, verbose=False)["input_ids"])

    def _loader(self, windows: Tensor, shuffle: bool = False) -> DataLoader:
        workers = default_workers(self.trainer) if self.num_workers is None else self.num_workers
        return DataLoader(
            windows, batch_size=self.batch_size, shuffle=shuffle, num_workers=workers, persistent_workers=workers > 0
        )
