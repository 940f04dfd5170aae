"""Chooses the device and its fastest precision: float32, mixed precision or int8 quantisation."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Literal, cast, get_args

import torch
from numpy.typing import ArrayLike
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedcore.core.errors import InputError, suggestion
from fedcore.models.gpus import find_gpus
from fedcore.models.quantised import quantise

Precision = Literal["float32", "bfloat16", "int8"]


@cache
def best_device() -> torch.device:
    if not (gpus := find_gpus().usable):
        return torch.device("cpu")
    torch.cuda.set_device(first := min(gpus))
    torch.backends.cudnn.allow_tf32 = False  # `exact` segmentation must be true float32
    _make_gpus_deterministic()
    return torch.device("cuda", first)


def _make_gpus_deterministic() -> None:
    """A repeated run must give the same weights.

    Strict determinism would fail any network with an operation that has no such kernel. The lenient kind leaves out
    the backward pass of fused attention, so that is turned off. The foundation models turn it on for themselves.
    """
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def copied_to(device: torch.device, values: ArrayLike, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The values as a tensor on the device.

    A plain copy to a GPU waits until all the work queued there is done, and leaves it idle while the next is prepared.
    A copy from pinned memory joins the queue.
    """
    tensor = torch.tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def quickest_precision(device: torch.device) -> Precision:
    if chosen := os.environ.get("FEDCORE_PRECISION"):
        valid = [name for name in get_args(Precision) if name != "int8" or device.type == "cpu"]
        if chosen not in valid:
            raise InputError(f'FEDCORE_PRECISION cannot be "{chosen}" here. {suggestion(chosen, valid)}')
        return cast(Precision, chosen)
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    features = torch.cpu.get_capabilities()
    if features.get("avx512_bf16") or features.get("amx_bf16"):
        return "bfloat16"
    return "int8" if features.get("avx2") else "float32"


def mixed_type(device: torch.device) -> torch.dtype:
    """The dtype for mixed-precision training. A GPU without bfloat16 uses float16, which needs gradient scaling."""
    is_older_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if is_older_gpu and not os.environ.get("FEDCORE_PRECISION"):
        return torch.float16
    return activation_type(quickest_precision(device))


def keep_depthwise_in_float32(network: torch.nn.Module) -> None:
    """Exempts depthwise convolutions from autocast. On a CPU most take five to ten times as long in bfloat16."""

    def in_float32(forward: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return forward(inputs.float()).to(inputs.dtype)

    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.groups == layer.in_channels > 1:
            layer.forward = partial(in_float32, layer.forward)  # type: ignore[method-assign]


def activation_type(precision: Precision) -> torch.dtype:
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def lower(module: torch.nn.Module, precision: Precision) -> None:
    """Converts `module` in place. With int8 only its linear layers change, and it still takes float32."""
    if precision == "int8":
        quantise(module)
    else:
        module.to(activation_type(precision))


@contextmanager
def fit_for_vmap() -> Iterator[None]:
    """vmap would run the fused attention kernels one by one, and warns of each small operation that it runs so."""
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield
