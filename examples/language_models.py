"""A dense and a mixture-of-experts language model, in plain PyTorch. Neither knows about the swap."""

from collections.abc import Callable
from typing import Literal

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.checkpoint import checkpoint

from examples.text_data import TextData
from lightning_swap import muon_with_adamw


class Block(nn.Module):
    def __init__(self, width: int, heads: int, feed_forward: nn.Module) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.feed_forward = feed_forward

    def forward(self, hidden: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(self.feed_forward_norm(hidden))


class Experts(nn.Module):
    """Stacked in 3-D tensors: an idle expert then has a gradient of zero, and DDP sees no unused parameter."""

    def __init__(self, width: int, num_experts: int) -> None:
        super().__init__()
        self.up = nn.Parameter(nn.init.normal_(torch.empty(num_experts, 2 * width, width), std=width**-0.5))
        self.down = nn.Parameter(nn.init.normal_(torch.empty(num_experts, width, 2 * width), std=0.02))

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        mixed = torch.zeros_like(tokens)
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            rows, choice = torch.where(chosen == expert)
            output = F.linear(F.gelu(F.linear(tokens[rows], up)), down) * shares[rows, choice, None]
            mixed.index_add_(0, rows, output.to(mixed.dtype))
        return mixed


class MixtureOfExperts(nn.Module):
    """Sends each token to its `top_k` experts."""

    def __init__(self, width: int, num_experts: int, top_k: int) -> None:
        super().__init__()
        self.num_experts, self.top_k = num_experts, top_k
        self.router = nn.Linear(width, num_experts, bias=False)
        self.experts = Experts(width, num_experts)
        self.imbalance: Tensor | None = None
        """Of the latest forward pass: 1 where all experts get the same load, and more otherwise."""

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, 1)
        probabilities = self.router(tokens).softmax(-1)
        shares, chosen = probabilities.topk(self.top_k)
        load = torch.zeros_like(probabilities).scatter_(1, chosen, 1 / self.top_k).mean(0)
        self.imbalance = self.num_experts * (load * probabilities.mean(0)).sum()
        return self.experts(tokens, chosen, shares).view_as(hidden)


class LanguageModel(L.LightningModule):
    """A decoder that predicts the next token. A subclass saves the hyperparameters and gives the feed-forward layer."""

    def build(self, feed_forward: Callable[[], nn.Module]) -> None:
        size = self.hparams
        if size.width % size.heads:
            raise ValueError(f"width={size.width} must be a multiple of heads={size.heads}.")
        self.token_embedding = nn.Embedding(size.vocabulary, size.width)
        self.position_embedding = nn.Embedding(size.context, size.width)
        self.blocks = nn.ModuleList(Block(size.width, size.heads, feed_forward()) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, TextData):
            data.check_against(self.hparams.vocabulary, self.hparams.context + 1)  # the last token is only a target

    def configure_model(self) -> None:
        """Shards the weights under `SwapModelParallelStrategy`. Other strategies give no mesh."""
        if self.device_mesh is not None and not isinstance(self, FSDPModule):  # `test` after `fit` calls it again
            for module in (*self.blocks, self):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = self.token_embedding(tokens) + self.position_embedding(positions)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.hparams.recompute else block(hidden)
        return self.head(self.norm(hidden))

    def loss(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        loss = self.loss(tokens)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.loss(tokens), prog_bar=True, sync_dist=True)

    def test_step(self, tokens: Tensor, batch_idx: int) -> None:
        self.log("test_loss", self.loss(tokens), sync_dist=True)

    def predict_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        return self(tokens)[:, -1].argmax(-1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.hparams.optimizer == "muon":
            return muon_with_adamw(self, lr=self.hparams.lr)
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class DenseLM(LanguageModel):
    """A small GPT.

    Args:
        width: The size of a token's hidden state.
        layers: The number of blocks.
        heads: Attention heads in a block.
        vocabulary: The number of different tokens.
        context: The longest sequence.
        recompute: Recomputes each block in the backward pass, in place of keeping its activations.
        optimizer: "muon" is Muon for the hidden matrices and AdamW for the rest.
        lr: The learning rate.
    """

    def __init__(
        self,
        width: int = 128,
        layers: int = 4,
        heads: int = 4,
        vocabulary: int = 256,
        context: int = 1024,
        recompute: bool = False,
        optimizer: Literal["adamw", "muon"] = "adamw",
        lr: float = 1e-3,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.build(lambda: nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)))


class MoELM(LanguageModel):
    """A small GPT whose feed-forward layers are mixtures of experts.

    Args:
        width: The size of a token's hidden state.
        layers: The number of blocks.
        heads: Attention heads in a block.
        num_experts: Experts in a block.
        top_k: Experts that each token uses.
        balance: The weight of the loss that spreads tokens evenly over the experts.
        vocabulary: The number of different tokens.
        context: The longest sequence.
        recompute: Recomputes each block in the backward pass, in place of keeping its activations.
        optimizer: "muon" is Muon for the hidden matrices, each expert's too, and AdamW for the rest.
        lr: The learning rate.
    """

    def __init__(
        self,
        width: int = 128,
        layers: int = 4,
        heads: int = 4,
        num_experts: int = 8,
        top_k: int = 2,
        balance: float = 0.01,
        vocabulary: int = 256,
        context: int = 1024,
        recompute: bool = False,
        optimizer: Literal["adamw", "muon"] = "adamw",
        lr: float = 1e-3,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k={top_k} must be from 1 to num_experts={num_experts}.")
        self.save_hyperparameters()
        self.build(lambda: MixtureOfExperts(width, num_experts, top_k))

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        loss = super().training_step(tokens, batch_idx)
        imbalance = torch.stack([block.feed_forward.imbalance for block in self.blocks]).mean()
        self.log("imbalance", imbalance)
        return loss + self.hparams.balance * imbalance
