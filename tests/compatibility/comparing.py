from collections.abc import Mapping

import torch


def assert_same(actual, expected, where="outcome"):
    """Nested containers with the same bits."""
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype, f"{where}: {actual.dtype}, not {expected.dtype}"
        assert torch.equal(actual, expected), f"{where} is off by {(actual - expected).abs().max()}"
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), f"{where} differs in {actual.keys() ^ expected.keys()}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {len(actual)} entries, not {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert actual == expected, f"{where}: {actual!r}, not {expected!r}"
