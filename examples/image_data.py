"""Images in one folder for each class. Needs `pip install pillow numpy`."""

from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from examples.workers import default_workers


class ImageFolder(Dataset):
    def __init__(self, path: str, size: int) -> None:
        classes = sorted(each for each in Path(path).iterdir() if each.is_dir() and not each.name.startswith("."))
        self.size = size
        self.files = [
            (file, label)
            for label, folder in enumerate(classes)
            for file in sorted(folder.iterdir())
            if file.suffix.lower() in Image.registered_extensions() and not file.name.startswith(".")
        ]
        if not self.files:
            raise ValueError(f"{path} has no images. Put them in one folder for each class, such as {path}/cats/1.jpg.")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file, label = self.files[index]
        with Image.open(file) as image:
            square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (self.size, self.size))
        return torch.from_numpy(np.array(square)).permute(2, 0, 1) / 127.5 - 1, label


class ImageData(L.LightningDataModule):
    """Batches of pixels from -1 to 1, and labels.

    Args:
        path: The folder that has one folder for each class.
        size: The side of the square that each image is cropped and scaled to.
        batch_size: Images in a micro-batch, on each rank.
        num_workers: By default, this rank's share of the usable cores, at most 32.
    """

    def __init__(self, path: str, size: int = 224, batch_size: int = 8, num_workers: int | None = None) -> None:
        super().__init__()
        self.path, self.size, self.batch_size, self.num_workers = path, size, batch_size, num_workers

    def train_dataloader(self) -> DataLoader:
        workers = default_workers(self.trainer) if self.num_workers is None else self.num_workers
        images = ImageFolder(self.path, self.size)
        return DataLoader(
            images, batch_size=self.batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )

    def val_dataloader(self) -> list[DataLoader]:
        return []  # nothing is held out
