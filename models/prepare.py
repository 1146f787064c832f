"""Getting Megatron ready for a kind of device."""


def prepare_megatron(device_type: str) -> None:
    """Call before Megatron is imported."""
    if device_type == "cpu":
        from tp_layers.models.megatron_cpu.enable import enable_megatron_on_cpu

        enable_megatron_on_cpu()
    elif device_type == "npu":
        from tp_layers.models.ascend import enable_megatron_on_ascend

        enable_megatron_on_ascend()
