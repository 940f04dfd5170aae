"""A network's pass with its weights somewhere on a straight line, at one place or at many at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, conv2d, embedding, linear
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_SAME_AT_EVERY_PLACE = {Tensor.dtype.__get__, Tensor.shape.__get__, Tensor.device.__get__}  # type: ignore[attr-defined]


class StatisticsHaveGradients(TorchFunctionMode):
    """torch will not differentiate BatchNorm by its running statistics, so it is written as a scale and a shift."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_scale_and_shift if func is batch_norm else func)(*args, **kwargs or {})


class Moved(TorchFunctionMode):
    """Each tensor that has a way, by its id, acts as if `distance` of that had been added to it.

    With a small input, most of a pass is spent on moving weights through memory. A layer that is linear in its weights
    gives f(x, W + dV) = f(x, W) + d·f(x, V), so under `vmap` all distances share one reading of W and V.
    """

    def __init__(self, ways: Mapping[int, Tensor], distance: Tensor) -> None:
        super().__init__()
        self._ways, self._distance = ways, distance

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (conv2d, linear, embedding) and len(args) > 1 and id(args[1]) in self._ways:
            return self._linear(func, *args, **kwargs)
        if func not in _SAME_AT_EVERY_PLACE:
            args, kwargs = tree_map_only(Tensor, self._moved, (args, kwargs))
        return (_scale_and_shift if func is batch_norm else func)(*args, **kwargs)

    def _linear(self, func: Callable[..., Tensor], given: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def way_of(bias: Tensor) -> Tensor | None:
            return self._ways.get(id(bias))

        way_args, way_kwargs = tree_map_only(Tensor, way_of, (args, kwargs))
        along = func(self._moved(given), self._ways[id(weight)], *way_args, **way_kwargs)
        return func(self._moved(given), weight, *args, **kwargs) + self._distance * along

    def _moved(self, tensor: Tensor) -> Tensor:
        way = self._ways.get(id(tensor))
        return tensor if way is None else tensor + self._distance * way


def _scale_and_shift(
    maps: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if running_mean is None or running_var is None:
        return batch_norm(maps, None, None, weight, bias, training, momentum, eps)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    by_channel = (-1, *[1] * (maps.ndim - 2))
    return torch.addcmul(shift.view(by_channel), maps, scale.view(by_channel))
