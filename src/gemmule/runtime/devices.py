"""The `device` option."""

import re

from gemmule.backends.cpu.device import CpuDevice
from gemmule.backends.device import Device
from gemmule.core.errors import UnsupportedError, missing_extra


def check_device(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"cpu|torch:(cpu|mps|cuda(:(0|[1-9][0-9]?))?)", name):
        raise UnsupportedError(f"device={name!r} is not supported. Use cpu, torch:cuda, torch:mps or torch:cpu.")


def open_device(name: str, exact: bool = False) -> Device:
    """`exact` asks for float32 activations and cache."""
    check_device(name)
    if name == "cpu":
        return CpuDevice(exact)
    try:
        from gemmule.backends.torch.device import TorchDevice
    except ModuleNotFoundError as error:
        raise missing_extra(f"device={name!r}", "torch", error.name) from None
    return TorchDevice(name.removeprefix("torch:"), exact)
