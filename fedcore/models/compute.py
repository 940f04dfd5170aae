"""Which device runs the models, and the quickest number format that it has."""

import os
import warnings
from functools import cache
from typing import Literal, cast, get_args

import torch

from fedcore.errors import InputError, suggestion

Precision = Literal["float32", "bfloat16", "int8"]


@cache
def best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A repeated run must give the same weights, and `exact` segmentation must be true float32.
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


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
    """For training. A GPU without bfloat16 still gains from float16, which needs its gradients scaled."""
    is_older_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if is_older_gpu and not os.environ.get("FEDCORE_PRECISION"):
        return torch.float16
    return activation_type(quickest_precision(device))


def activation_type(precision: Precision) -> torch.dtype:
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def lower(module: torch.nn.Module, precision: Precision) -> None:
    """Converts `module` in place. With int8 only its linear layers change, and it still takes float32."""
    if precision != "int8":
        module.to(activation_type(precision))
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch points to torchao, whose int8 is quick only after compiling
        weights = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        torch.ao.quantization.quantize_dynamic(module, weights, inplace=True)
