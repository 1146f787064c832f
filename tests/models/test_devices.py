import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

from tp_layers.models import device
from tp_layers.models.prepare import prepare_megatron


@pytest.mark.parametrize(
    "found, chosen", [(None, "cpu"), ("mps", "cpu"), ("cuda", "cuda"), ("npu", "npu")]
)
def test_the_device_chooses_itself(found, chosen):
    accelerator = found and mock.Mock(type=found)
    with mock.patch.object(torch.accelerator, "current_accelerator", return_value=accelerator):
        assert device.best_device_type() == chosen


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_the_distributed_backend_is_torchs_own_choice(device_type):
    """torch knows an NPU's only with torch_npu installed."""
    wanted = torch.distributed.get_default_backend_for_device(device_type)
    assert device.DISTRIBUTED_BACKENDS[device_type] == wanted


@pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="it is installed")
def test_torch_npu_is_imported_for_an_npu_only():
    prepare_megatron("cuda")
    assert "torch_npu" not in sys.modules
    with mock.patch.dict("os.environ"), pytest.raises(ImportError, match="torch_npu"):
        prepare_megatron("npu")


@pytest.mark.parametrize("gpus, index, shared", [(1, 0, True), (2, 1, True), (4, 3, False)])
def test_ranks_share_gpus_that_are_too_few(gpus, index, shared):
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="3", LOCAL_WORLD_SIZE="4", WORLD_SIZE="4"),
        mock.patch.object(torch.accelerator, "device_count", return_value=gpus),
        mock.patch.object(torch.accelerator, "set_device_index") as set_device,
    ):
        assert device.claim_device("cuda") == torch.device("cuda", index)
        set_device.assert_called_once_with(index)
        assert os.environ.get("NCCL_HOSTID", "").endswith("-3") == shared
        assert ("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES" in os.environ) == shared
