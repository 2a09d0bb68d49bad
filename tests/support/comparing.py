from collections import deque
from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor


def assert_same(actual, expected, where="value"):
    """`torch.equal`, with equal classes, dtypes and placements, through nested containers."""
    if isinstance(expected, torch.Tensor):
        assert (_class(actual), actual.dtype) == (_class(expected), expected.dtype), where
        if isinstance(expected, DTensor):
            assert actual.placements == expected.placements, where
            actual, expected = actual.to_local(), expected.to_local()
        assert torch.equal(actual.cpu(), expected.cpu()), where
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), f"{where} differs in {actual.keys() ^ expected.keys()}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert actual == expected, f"{where}: {actual!r}, not {expected!r}"


def _class(tensor):
    return type(tensor.detach()) if isinstance(tensor, torch.nn.Parameter) else type(tensor)
