"""Watches the first forward pass, to learn which parameters each module needs, and when."""

import itertools
import weakref
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_swap.optim.errors import SwapError


class ForwardOrder:
    def __init__(self) -> None:
        self._called: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._needs: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()
        called = self._called

        def note(module: nn.Module, args: object) -> None:
            if not torch.compiler.is_compiling():
                called.setdefault(module)

        self.stop_watching = weakref.finalize(self, register_module_forward_pre_hook(note).remove)

    def note(self, module: nn.Module) -> None:
        """For a module that is entered by another method than `forward`."""
        self._called.setdefault(module)

    def needs(self, module: nn.Module) -> list[Tensor]:
        """Its own parameters, and those of children that it does not call: it may hand them to a kernel itself."""
        if module not in self._needs:
            self._needs[module] = list(self._find_needs(module))
        return self._needs[module]

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(p for module in list(self._called) for p in self.needs(module)))

    def refuse_unguardable(self, parameters: Collection[Tensor]) -> None:
        modules = dict.fromkeys(child for module in list(self._called) for child in module.modules())
        for module in modules:
            reason = _bypasses_python(module)
            if reason and any(parameter in parameters for parameter in module.parameters()):
                raise refusal(f"{getattr(module, 'original_name', type(module).__name__)} {reason}")
        tensors = {t for module in modules for t in itertools.chain(module.parameters(False), module.buffers(False))}
        owners: dict[int, Tensor] = {}
        for tensor in tensors.union(parameters):
            if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_sparse and tensor.numel():
                other = owners.setdefault(tensor.untyped_storage().data_ptr(), tensor)
                if other is not tensor and (tensor in parameters or other in parameters):
                    shapes = f"{tuple(tensor.shape)} and {tuple(other.shape)}"
                    raise refusal(f"weights of shapes {shapes} have aliased storage, so one can be read as the other")

    def _find_needs(self, module: nn.Module) -> Iterator[Tensor]:
        yield from module.parameters(recurse=False)
        for child in module.children():
            if child not in self._called:
                yield from self._find_needs(child)


def refusal(cause: str) -> SwapError:
    return SwapError(f"overlap=True cannot keep this run exact: {cause}. Pass overlap=False.")


def _bypasses_python(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript, which reads its weights where no hook sees it"
    if "make_graphed_callables" in getattr(module.forward, "__qualname__", ""):
        return "is captured in a CUDA graph, which reads its weights where no hook sees it"
    return None
