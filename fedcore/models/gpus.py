"""Which GPUs torch can compute on, and otherwise why not. It imports torch only on a machine with a GPU's driver."""

import ctypes
import os
import re
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

VISIBLE = "CUDA_VISIBLE_DEVICES"


class Gpus(NamedTuple):
    usable: dict[int, str]  # their names, by torch's index
    reason: str = ""  # why there are none, or why some are left out

    def in_words(self) -> str:
        """Such as "the CPU, as this machine has no GPU driver"."""
        if not self.usable:
            return f"the CPU, as {self.reason}"
        named = ", ".join(f"GPU {index} ({name})" for index, name in self.usable.items())
        return f"{named}, but {self.reason}" if self.reason else named


@cache
def find_gpus() -> Gpus:
    if os.environ.get(VISIBLE) in ("", "-1"):
        return Gpus({}, f"{VISIBLE} hides every GPU")
    if not _has_a_driver():
        return Gpus({}, "this machine has no GPU driver")
    import torch

    if not torch.backends.cuda.is_built():
        return Gpus({}, "this torch was built without CUDA")
    with warnings.catch_warnings(record=True, action="always") as caught:  # torch only warns of a driver that is old
        if not torch.cuda.is_available():
            cause = f" ({re.split(r'[.] ', str(caught[0].message))[0]})" if caught else ""
            return Gpus({}, f"torch finds no GPU that it can use{cause}")
        built_for, usable, left_out = torch.cuda.get_arch_list(), {}, []
        for index in range(torch.cuda.device_count()):
            name = torch.cuda.get_device_name(index)
            if torch.version.hip or has_kernels(built_for, *torch.cuda.get_device_capability(index)):
                usable[index] = name
            else:
                left_out.append(f"GPU {index} ({name})")
    advice = f"this torch has no kernels for {', '.join(left_out)}, which needs a build for another version of CUDA"
    return Gpus(usable, advice if left_out else "")


def has_kernels(built_for: Sequence[str], major: int, minor: int) -> bool:
    """A binary, such as sm_86, runs within its own major version, and PTX, such as compute_90, on any later GPU."""
    for kind, *version in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        own_major, own_minor = map(int, version)
        if (own_major, own_minor) <= (major, minor) and (kind == "compute" or own_major == major):
            return True
    return False


def showing(indices: Sequence[int]) -> dict[str, str]:
    """The environment in which a child process sees these of this process's GPUs, in this order."""
    visible = os.environ[VISIBLE].split(",") if VISIBLE in os.environ else None
    return {VISIBLE: ",".join(visible[index] if visible else str(index) for index in indices)}


def _has_a_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's, which torch also reaches as "cuda"
    return True
