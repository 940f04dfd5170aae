"""The choice of a device, with torch's own answers about GPUs replaced, and the quicker kernels against torch's."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fedcore.models import gpus
from fedcore.models.foundation import attention
from fedcore.models.gpus import VISIBLE, find_gpus, has_kernels, showing
from fedcore.models.quantised import Int8Linear, quantise

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
V100, L4 = ("Tesla V100", (7, 0)), ("NVIDIA L4", (8, 9))


@pytest.fixture
def found_with(monkeypatch):
    def found(*cards, warning=None):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return bool(cards)

        monkeypatch.delenv(VISIBLE, raising=False)
        monkeypatch.setattr(gpus, "_has_a_driver", lambda: True)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        for name, answer in {
            "is_available": is_available,
            "get_arch_list": lambda: CUDA_13,
            "device_count": lambda: len(cards),
            "get_device_name": lambda index: cards[index][0],
            "get_device_capability": lambda index: cards[index][1],
        }.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        return find_gpus.__wrapped__()

    return found


def test_a_gpu_for_which_torch_has_no_kernels_is_left_out_and_named(found_with):
    assert found_with(L4, L4).in_words() == "GPU 0 (NVIDIA L4), GPU 1 (NVIDIA L4)"
    assert found_with(V100).in_words().startswith("the CPU, as this torch has no kernels for GPU 0 (Tesla V100)")
    mixed = found_with(V100, L4)
    assert list(mixed.usable) == [1]
    assert mixed.in_words().startswith("GPU 1 (NVIDIA L4), but this torch has no kernels for GPU 0")


def test_an_old_driver_is_given_as_the_reason_for_the_cpu(found_with):
    found = found_with(warning="The NVIDIA driver on your system is too old (found version 11040). Please update it.")
    assert not found.usable
    assert found.in_words().endswith("(The NVIDIA driver on your system is too old (found version 11040))")


def test_kernels_run_where_nvidias_rules_of_compatibility_say():
    capabilities = [(7, 0), (7, 5), (8, 9), (9, 0), (10, 3), (11, 0), (12, 1)]
    assert [has_kernels(CUDA_13, *one) for one in capabilities] == [False, True, True, True, True, False, True]
    assert [has_kernels(["compute_90"], *one) for one in [(8, 9), (9, 0), (12, 0)]] == [False, True, True]


def test_a_child_is_shown_gpus_from_among_those_that_the_user_has_chosen(monkeypatch):
    monkeypatch.setenv(VISIBLE, "5,GPU-8932f937")
    assert showing([1, 0]) == {VISIBLE: "GPU-8932f937,5"}
    monkeypatch.delenv(VISIBLE)
    assert showing([2]) == {VISIBLE: "2"}


def test_torch_compiles_no_kernel_of_its_own_accord(monkeypatch):
    monkeypatch.delenv("TORCH_DISABLE_NATIVE_JIT")
    program = (
        "import fedcore.models.networks, torch._native.common_utils as own; print(own.check_native_jit_disabled())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "True\n"


@pytest.mark.parametrize("scale", [None, 0.3])
def test_unfused_attention_equals_torchs(monkeypatch, scale):
    monkeypatch.setattr(attention, "is_quicker_unfused", lambda *_: True)
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 4 * 7 * 11)  # which leaves a last block of two heads
    random = torch.Generator().manual_seed(0)
    given = [torch.randn(2, tokens, 3, 8, generator=random).transpose(1, 2) for tokens in (7, 11, 11)]
    torch.testing.assert_close(attention.attend(*given, scale), scaled_dot_product_attention(*given, scale=scale))


@pytest.mark.parametrize("shift", [0, 5, -5])
def test_a_layer_in_int8_is_within_its_rounding_of_float32(shift):
    torch.manual_seed(0)
    network, inputs = torch.nn.Sequential(torch.nn.Linear(96, 40)), torch.randn(3, 5, 96) + shift
    exact = network(inputs).detach()
    quantise(network)
    assert type(network[0]) is Int8Linear
    step = (inputs.max().clamp(min=0) - inputs.min().clamp(max=0)) / 127
    # An input errs by step / √12, and a row of torch's first weights has a norm of 1 / √3.
    assert (network(inputs) - exact).std() < 2 * step / 6
