"""Fine-tunes a pretrained Hugging Face model. Needs `pip install transformers`."""

from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForSeq2SeqLM

from examples.text_data import TextData


class Pretrained(L.LightningModule):
    """A subclass saves the hyperparameters, passes its model to `adopt`, and turns a batch into its inputs."""

    def adopt(self, model: Any) -> None:
        self.model = model.train()  # it is loaded in eval mode, which Lightning would keep
        if self.hparams.recompute:
            # transformers is renaming this method.
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()

    def inputs(self, batch: Any) -> dict[str, Any]:
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, TextData):
            config = self.model.config
            context = getattr(config, "max_position_embeddings", None)
            data.check_against(config.vocab_size, context and context * (2 if config.is_encoder_decoder else 1))

    def configure_model(self) -> None:
        """Shards the weights under `SwapModelParallelStrategy`. Other strategies give no mesh."""
        if self.device_mesh is not None and not isinstance(self.model, FSDPModule):
            blocks = [each for each in self.model.modules() if type(each).__name__ in self.model._no_split_modules]
            for module in (*reversed(blocks), self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.model(**self.inputs(batch)).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.model(**self.inputs(batch)).loss, prog_bar=True, sync_dist=True)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("test_loss", self.model(**self.inputs(batch)).loss, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class CausalLM(Pretrained):
    """Predicts the next token of `TextData`.

    Args:
        name: A model on the Hugging Face hub, or its folder.
        recompute: Recomputes each block in the backward pass, in place of keeping its activations.
        lr: The learning rate.
    """

    def __init__(self, name: str = "openai-community/gpt2", recompute: bool = False, lr: float = 5e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.adopt(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))

    def inputs(self, tokens: Tensor) -> dict[str, Any]:
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}


class Seq2SeqLM(Pretrained):
    """Reads the first half of each window of `TextData`, and writes the second.

    Args:
        name: A model on the Hugging Face hub, or its folder.
        recompute: Recomputes each block in the backward pass, in place of keeping its activations.
        lr: The learning rate.
    """

    def __init__(self, name: str = "google-t5/t5-small", recompute: bool = False, lr: float = 1e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.adopt(AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32))

    def inputs(self, tokens: Tensor) -> dict[str, Any]:
        source, target = tokens.chunk(2, dim=1)
        return {"input_ids": source.contiguous(), "labels": target.contiguous(), "use_cache": False}


class ImageClassifier(Pretrained):
    """Classifies `ImageData`, with a new head.

    Args:
        name: A model on the Hugging Face hub, or its folder.
        classes: The number of classes.
        recompute: Recomputes each block in the backward pass, in place of keeping its activations.
        lr: The learning rate.
    """

    def __init__(
        self, name: str = "google/vit-base-patch16-224", classes: int = 2, recompute: bool = False, lr: float = 5e-5
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        new_head = {"num_labels": classes, "ignore_mismatched_sizes": True}
        self.adopt(AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32, **new_head))

    def setup(self, stage: str) -> None:
        if hasattr(data := self.trainer.datamodule, "check_against"):  # importing `ImageData` would need pillow
            data.check_against(self.hparams.classes, getattr(self.model.config, "image_size", None))

    def inputs(self, batch: list[Tensor]) -> dict[str, Any]:
        return {"pixel_values": batch[0], "labels": batch[1]}
