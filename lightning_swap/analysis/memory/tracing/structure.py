"""What the forecast reads from a model's tree of modules."""

from collections import Counter

from torch import nn

from lightning_swap.analysis.memory.tracing import internals


def repeated_blocks(module: nn.Module, path: str = "") -> dict[str, list[str]]:
    """The outermost runs of like modules with weights, by the name of the list that holds each run."""
    children = {f"{path}.{name}".lstrip("."): child for name, child in module.named_children()}
    members = []
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        kinds = {name: type(child) for name, child in children.items() if next(child.parameters(), None) is not None}
        counts = Counter(kinds.values())
        # A list of lists is never called itself, so its members are looked for further down.
        members = [n for n, kind in kinds.items() if counts[kind] > 1 and kind not in (nn.ModuleList, nn.ModuleDict)]
    found = {path: members} if members else {}
    for name, child in children.items():
        if name not in members:
            found.update(repeated_blocks(child, name))
    return found


def fsdp_units(model: nn.Module) -> dict[str, internals.FsdpPolicy]:
    return {name: policy for name, module in model.named_modules() if (policy := internals.fsdp_policy(module))}


def is_compiled(model: nn.Module) -> bool:
    signs = ("_compiled_call_impl", "_compiler_ctx", "dynamo_ctx")
    return any(vars(module).get(sign) is not None for module in model.modules() for sign in signs)
