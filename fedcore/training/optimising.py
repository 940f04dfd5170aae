"""One optimiser step, in mixed precision, with FedProx's pull towards the global model (Li et al. 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedcore.models.compute import mixed_type
from fedcore.spec.train import TrainSpec


class Stepper:
    def __init__(self, parameters: list[Tensor], spec: TrainSpec, learning_rate: float) -> None:
        device = parameters[0].device
        dtype = mixed_type(device) if spec.mixed_precision else torch.float32
        self.precision = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        self._scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        self._parameters, self._views = parameters, [_as_stored(tensor.detach(), tensor) for tensor in parameters]
        self._mu = spec.proximal_mu if spec.strategy == "fedprox" else 0
        self._anchors = [view.clone() if self._mu else view for view in self._views]
        self._optimiser = (
            torch.optim.SGD(self._views, learning_rate, spec.momentum, weight_decay=spec.weight_decay)
            if spec.optimizer == "sgd"
            else torch.optim.AdamW(self._views, learning_rate, weight_decay=spec.weight_decay, fused=True)
        )

    def step(self, loss: Tensor) -> None:
        self.follow(torch.autograd.grad(self._scaler.scale(loss), self._parameters, materialize_grads=True))

    def follow(self, gradients: Sequence[Tensor]) -> None:
        for view, parameter, gradient in zip(self._views, self._parameters, gradients, strict=True):
            view.grad = _as_stored(gradient, parameter).contiguous()
        if self._mu:
            self._scaler.unscale_(self._optimiser)
            for view, anchor in zip(self._views, self._anchors, strict=True):
                view.grad = view.grad + self._mu * (view - anchor)  # type: ignore[operator]
        self._scaler.step(self._optimiser)
        self._scaler.update()


def _as_stored(tensor: Tensor, parameter: Tensor) -> Tensor:
    """The fused optimiser would transpose each channels-last gradient, which takes longer than its own work."""
    return tensor.permute(0, 2, 3, 1) if parameter.ndim == 4 and not parameter.is_contiguous() else tensor
