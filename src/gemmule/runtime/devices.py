"""The `device` option."""

from gemmule.backends.cpu.device import CpuDevice
from gemmule.backends.device import Device
from gemmule.core.errors import missing_extra
from gemmule.core.options.loading import checked_option


def open_device(name: str, exact: bool = False) -> Device:
    """`exact` asks for float32 activations and cache."""
    checked_option("device", name)
    if name == "cpu":
        return CpuDevice(exact)
    try:
        from gemmule.backends.torch.device import TorchDevice
    except ModuleNotFoundError as error:
        raise missing_extra(f"device={name!r}", "torch", error.name) from None
    return TorchDevice(name.removeprefix("torch:"), exact)
