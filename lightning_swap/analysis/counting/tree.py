"""The model as its author wrote it: no wrappers, and each weight at its size before any sharding."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import nn

# Where torch.compile, activation checkpointing, FSDP, fairscale and Fabric keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module", "_forward_module")

# Tensor-parallel layers of fairscale and Megatron: the local size, the names of the whole size, the weights it cuts.
_PARTITIONS = (
    ("output_size_per_partition", ("out_features", "output_size"), {"weight": 0, "bias": 0}),
    ("input_size_per_partition", ("in_features", "input_size"), {"weight": 1}),
    ("num_embeddings_per_partition", ("num_embeddings",), {"weight": 0}),
    ("embedding_dim_per_partition", ("embedding_dim",), {"weight": 1}),
)


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter. Modules that tie a parameter hold the same ``Weight``."""

    shape: tuple[int, ...]
    trainable: bool
    doubt: str = ""  # why the shape may not be the true one

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Node:
    """One module, at one place in the model."""

    path: str
    module: nn.Module
    weights: dict[str, Weight]
    children: dict[str, "Node"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def kind(self) -> str:
        return type(self.module).__name__

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def all_weights(self) -> Iterator[Weight]:
        for node in self.walk():
            yield from node.weights.values()

    def has_weights(self) -> bool:
        return any(True for _ in self.all_weights())

    def parts(self) -> list["Node"]:
        """The children that hold weights."""
        return [child for child in self.children.values() if child.has_weights()]


def read_tree(model: nn.Module) -> Node:
    """Reads shapes and attributes only: no data, and no message to another rank."""
    flattened = _flattened_weights(model)
    seen: dict[int, Weight] = {}

    def read(module: nn.Module, path: str, ancestors: frozenset[nn.Module]) -> Node:
        module = unwrap(module)
        weights = {
            name: seen.setdefault(id(parameter), _weight(module, name, parameter))
            for name, parameter in module.named_parameters(recurse=False)
            if not _is_flat(parameter)
        }
        node = Node(path, module, weights | flattened.get(module, {}))
        ancestors |= {module}
        # Not `named_children`, which drops a block that a list repeats.
        for name, child in module._modules.items():
            if child is not None and unwrap(child) not in ancestors:
                node.children[name] = read(child, node.path_of(name), ancestors)
        return node

    return read(model, "", frozenset())


def unwrap(module: nn.Module) -> nn.Module:
    names = ("module",) if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) else _WRAPPED
    inner = next((module._modules[name] for name in names if name in module._modules), None)
    return module if inner is None else unwrap(inner)


def stated(holder: object, *names: str) -> int | None:
    """The first of these attributes that is a positive whole number."""
    for name in names:
        try:
            value = getattr(holder, name, None)
        except Exception:  # a property may raise anything: a transformers config does, for values that vary by layer
            continue
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
            return int(value)
    return None


def _weight(module: nn.Module, name: str, parameter: nn.Parameter) -> Weight:
    trainable = parameter.requires_grad
    if isinstance(parameter, nn.UninitializedParameter):
        return Weight((0,), trainable, "has no shape yet and is left out. Run one forward pass first")
    if (shape := _recorded_shape(module, name, parameter)) is not None:
        return Weight(shape, trainable)
    doubt = ""
    if getattr(parameter, "tensor_model_parallel", False):
        doubt = "is a tensor-parallel shard of unknown whole size. Count the model before it is split"
    elif parameter.dtype in (torch.uint8, torch.int32) and parameter.ndim > 1:
        doubt = "looks packed, and is counted as stored. Count the model before it is quantized"
    return Weight(tuple(parameter.shape), trainable, doubt)  # a DTensor's shape is the global one


def _recorded_shape(module: nn.Module, name: str, parameter: nn.Parameter) -> tuple[int, ...] | None:
    """The whole shape, where a library has noted it beside the part that it keeps."""
    notes = (
        getattr(parameter, "ds_shape", None),  # DeepSpeed ZeRO-3
        getattr(parameter, "_orig_size", None),  # fairscale FSDP
        getattr(getattr(parameter, "quant_state", None), "shape", None),  # bitsandbytes, 4-bit
    )
    recorded = next((note for note in notes if note is not None), None)
    shape = list(parameter.shape if recorded is None else recorded)
    for local, wholes, cuts in _PARTITIONS:
        if name in cuts and stated(module, local) and (whole := stated(module, *wholes)):
            shape[cuts[name]] = whole
            return tuple(shape)
    if hasattr(parameter, "_local_type"):
        return _declared_shape(module, name, shape)
    return None if recorded is None else tuple(shape)


def _declared_shape(module: nn.Module, name: str, local: list[int]) -> tuple[int, ...]:
    """torchtitan keeps plain, SPMD-typed shards until FSDP takes them. Its layers still state their whole sizes."""
    rows = stated(module, "out_features", "num_embeddings")
    columns = stated(module, "in_features", "embedding_dim")
    if rows and columns and name in ("weight", "bias"):
        last = [rows, columns] if name == "weight" else [rows]
        local[-len(last) :] = last
        if (groups := stated(module, "group_size")) and len(local) > len(last):
            local[0] = groups
    return tuple(local)


def _is_flat(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "_param_infos")


def _flattened_weights(model: nn.Module) -> dict[nn.Module, dict[str, Weight]]:
    """The weights that FSDP 1, of torch or of fairscale, has merged into flat parameters, by owner and name."""
    owners: dict[nn.Module, dict[str, Weight]] = defaultdict(dict)
    for module in model.modules():
        # With `use_orig_params` the flat parameter is not registered, and the registered ones are ragged shards.
        held = [*module.parameters(recurse=False), getattr(vars(module).get("_handle"), "flat_param", None)]
        for flat in held:
            if flat is not None and _is_flat(flat):
                (_read_torch_flat if hasattr(flat, "_shapes") else _read_fairscale_flat)(flat, owners)
    return owners


def _read_torch_flat(flat: Any, owners: dict[nn.Module, dict[str, Weight]]) -> None:
    originals = flat._params or [flat] * len(flat._shapes)
    records = zip(flat._param_infos, flat._shapes, flat._param_extensions, originals, strict=True)
    for info, shape, dtensor_spec, original in records:
        whole = getattr(dtensor_spec, "shape", shape)
        owners[info.module][info.param_name] = Weight(tuple(whole), original.requires_grad)
    for tie in flat._shared_param_infos:
        owners[tie.module][tie.param_name] = owners[tie.prim_module][tie.prim_param_name]


def _read_fairscale_flat(flat: Any, owners: dict[nn.Module, dict[str, Weight]]) -> None:
    for (_, module, name), shape in zip(flat._param_infos, flat._param_shapes, strict=True):
        owners[module][name] = Weight(tuple(shape), flat.requires_grad)
    for _, _, module, name, first_module, first_name in flat._shared_param_infos:
        owners[module][name] = owners[first_module][first_name]
