"""Choosing the device."""

import os
import platform

import torch

from tp_layers.kernels.comm.symmetric_memory import ALLOW_SHARED_GPU, DISABLE_MULTICAST

DISTRIBUTED_BACKENDS = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}


def best_device_type() -> str:
    """One of cuda, npu and cpu. torch imports torch_npu by itself where it is installed."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    known = accelerator is not None and accelerator.type in DISTRIBUTED_BACKENDS
    return accelerator.type if accelerator is not None and known else "cpu"


def claim_device(device_type: str) -> torch.device:
    """This rank's device, made the current one."""
    if device_type == "cpu":
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.accelerator.device_count()
    if device_type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > count:
        _allow_shared_gpus(index)
        index %= count
    torch.accelerator.set_device_index(index)
    return torch.device(device_type, index)


def _allow_shared_gpus(local_rank: int) -> None:
    """NCCL refuses two ranks of a host on one GPU, so each poses as a host and uses sockets."""
    os.environ["NCCL_HOSTID"] = f"{platform.node()}-{local_rank}"
    os.environ[ALLOW_SHARED_GPU] = "1"
    os.environ[DISABLE_MULTICAST] = "1"
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    if os.environ.get("WORLD_SIZE") == os.environ["LOCAL_WORLD_SIZE"]:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def describe_device(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return (
        f"{torch.get_num_threads()} thread(s) of {name} ({torch.backends.cpu.get_cpu_capability()})"
    )
