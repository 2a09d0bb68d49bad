"""The checks of test_simulated.py on real devices. `make test-hardware` runs them."""

import pytest
import torch

from lightning_swap import NPUAccelerator
from tests.device import checks

pytestmark = pytest.mark.hardware


@pytest.fixture(params=["cuda", "npu"])
def device(request, monkeypatch):
    if not (torch.cuda.is_available() if request.param == "cuda" else NPUAccelerator.is_available()):
        pytest.skip(f"no {request.param} device")
    # Without this, the reference does not even match itself.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("options", checks.OPTION_SETS)
@pytest.mark.parametrize("check", [checks.same_bits, checks.same_bits_with_masters, checks.same_bits_under_lightning])
def test_same_bits(device, check, options):
    check(device, checks.OPTION_SETS[options])


def test_trains_under_a_cap_at_which_plain_adamw_runs_out(device):
    api, layers, width = torch.get_device_module(device), 64, 2048
    api.empty_cache()
    api.set_per_process_memory_fraction(12 * layers * width * width / api.mem_get_info()[1])
    try:
        assert checks.peak_bytes_per_parameter(device, {}, layers, width, torch.float32) < 12
        with pytest.raises(RuntimeError, match="out of memory"):
            checks.peak_bytes_per_parameter(device, None, layers, width, torch.float32)
    finally:
        api.set_per_process_memory_fraction(1.0)
