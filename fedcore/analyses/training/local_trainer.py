"""Local training at a site: what every `LocalTrainer` is given, and the default one.

The default trainer runs the recipe's epochs with a fresh optimiser, in mixed precision.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedcore.analyses.edits import Cues
from fedcore.analyses.loader import Loader
from fedcore.analyses.training.history import Settings
from fedcore.analyses.training.logit_adjustment import adjustment, informative_examples
from fedcore.analyses.training.own_parts import own_criterion, own_transform, seed_everything
from fedcore.analyses.training.own_trainers import fit_with_own
from fedcore.analyses.training.replicas import Replicas, replicas_for, replicated
from fedcore.analyses.training.strategies.base import SiteHalf
from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.trainer import LocalTrainer, Sample, TrainContext, TrainStats
from fedcore.core.errors import FedcoreError, InputError
from fedcore.models.devices import keep_depthwise_in_float32, mixed_type
from fedcore.models.networks import Network
from fedcore.models.predicting import problem_of
from fedcore.protocol.site import Site
from fedcore.spec.train import TrainSpec

Loss = Callable[[Tensor, Tensor], Tensor]


def train_locally(
    network: Network,
    site: Site,
    spec: TrainSpec,
    settings: Settings,
    parts: Trainable,
    half: SiteHalf | None,
    cues: Cues | None = None,
) -> tuple[float, int]:
    """Has the recipe's trainer train in place. Returns the mean loss, and how many examples the site counts for."""
    if network.card.reads_volumes and network.device.type == "cpu":  # in bfloat16, small 3-D maps get wrong gradients
        spec = spec.model_copy(update={"mixed_precision": False})
    transform = own_transform(spec.transform, site.random) if spec.transform else None
    has_features = parts.has_fixed_features and not (spec.has_own_trainer and network.card.is_plugin)
    loader = Loader(network, site, "train", has_features, spec.augmentation, cues, transform)
    data = TrainingData(loader, network.device)
    # BatchNorm would learn nothing sound from one example at a time.
    with_batch_norm = not parts.has_fixed_statistics and min(spec.batch_size, len(data)) > 1
    model, hook = LocalModel(network, loader, parts, with_batch_norm).train(), GradientHook(network, half)
    loss = (
        own_criterion(spec.criterion, network.card)
        if spec.criterion
        else batch_loss(network, spec, settings, loader.labels)
    )
    context = TrainContext(spec, settings, site.random, loss, hook, bool(half), site.progress)
    (seed_everything if spec.own_code else torch.manual_seed)(int(site.random.integers(2**63)))  # for dropout
    if spec.has_own_trainer:
        stats = fit_with_own(model, network, data, context, site.name)
    else:
        stats = DefaultTrainer().fit(model, data, context)
    if not isinstance(stats, TrainStats):
        raise InputError(f"Its trainer's fit returned {type(stats).__name__}. It must return TrainStats(loss=...).")
    if not math.isfinite(stats.loss):
        raise FedcoreError("Its training diverged: the loss is not finite. Lower train.learningRate.")
    if half and not hook.was_called:
        raise FedcoreError(f"Its trainer never called context.correct_gradients(), which {spec.strategy} needs.")
    return float(stats.loss), informative_examples(loader.labels) if spec.logit_adjustment else len(data)


class DefaultTrainer(LocalTrainer):
    def fit(self, model: nn.Module, data: Dataset[Sample], context: TrainContext) -> TrainStats:
        assert isinstance(data, TrainingData), "it reads whole batches"
        assert isinstance(model, LocalModel)
        spec, settings = context.spec, context.settings
        orders = (context.random.permutation(len(data)) for _ in range(settings.local_epochs))
        plan = [rows for order in orders for rows in batches(order, spec.batch_size, spec.drop_last)]
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        hook = context.correct_gradients if context.has_gradient_hook else None
        optimiser = LocalOptimiser(parameters, spec, settings.learning_rate, len(plan), hook)
        if spec.mixed_precision and data.device.type == "cpu":
            keep_depthwise_in_float32(model)

        summed = torch.zeros((), dtype=torch.float64, device=data.device)

        def scaled_loss(targets: Tensor, logits: Tensor) -> Tensor:
            loss = context.loss(model.network.of_classes(logits.float()), targets)
            summed.add_(loss.detach() * len(targets))
            return optimiser.scaled(loss)

        with model.replicated(spec.batch_size) as replicas:
            for done, rows in enumerate(plan):
                context.progress(done, len(plan))
                inputs, targets = data.batch(rows)
                if replicas and len(rows) >= replicas.size:
                    optimiser.step(replicas.gradients(inputs, optimiser.dtype, partial(scaled_loss, targets)))
                    continue
                with optimiser.precision:
                    logits = model.every_logit(inputs)
                optimiser.step(torch.autograd.grad(scaled_loss(targets, logits), parameters, materialize_grads=True))
        return TrainStats(loss=summed.item() / sum(map(len, plan)))


class TrainingData(Dataset[Sample]):
    """A site's training examples. `batch` is the fast path, which augments many examples at once."""

    def __init__(self, loader: Loader, device: torch.device) -> None:
        self._loader, self.device = loader, device

    def __len__(self) -> int:
        return len(self._loader.labels)

    def __getitem__(self, row: int) -> Sample:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Sample]:
        """torch's DataLoader fetches a batch through this."""
        return list(map(Sample, *self.batch(np.asarray(rows))))

    def batch(self, rows: np.ndarray) -> Sample:
        return Sample(*self._loader.batch(rows))


class LocalModel(nn.Module):
    """The network as a trainer sees it. What the recipe freezes stays frozen, even after `train()`."""

    def __init__(self, network: Network, loader: Loader, parts: Trainable, with_batch_norm: bool) -> None:
        super().__init__()
        self.network, self._loader, self._parts, self._with_batch_norm = network, loader, parts, with_batch_norm

    def forward(self, inputs: Tensor) -> Tensor:
        return self._loader.logits(inputs)

    def every_logit(self, inputs: Tensor) -> Tensor:
        return self._loader.every_logit(inputs)

    def train(self, mode: bool = True) -> Self:
        if not mode:
            return super().train(False)
        self.training = True
        self.network.set_to_train(self._parts.parameters, self._with_batch_norm)
        return self

    def replicated(self, batch_size: int) -> AbstractContextManager[Replicas | None]:
        """Its replicas on the site's other GPUs, if there are any and they have enough to do."""
        size = 1 if self._loader.serves_features else replicas_for(self.network.card, batch_size)
        return replicated(self.network, self._with_batch_norm, size) if size > 1 else nullcontext()


class GradientHook:
    """Replaces the `.grad` of each trained parameter by what the strategy's site half makes of it."""

    def __init__(self, network: Network, half: SiteHalf | None) -> None:
        self._half, self.was_called = half, False
        self._parameters = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}

    @torch.no_grad()
    def __call__(self) -> None:
        if self._half is None:
            return
        parameters, self.was_called = self._parameters, True
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters.items()}
        corrected = self._half.correct(parameters, gradients)
        for name, parameter in parameters.items():
            parameter.grad = corrected[name]


class LocalOptimiser:
    """The recipe's optimiser, with its warm-up, loss scaling for float16 and the strategy's hook on the gradients."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        spec: TrainSpec,
        learning_rate: float,
        steps: int,
        hook: Callable[[], None] | None,
    ) -> None:
        device = parameters[0].device
        dtype = self.dtype = mixed_type(device) if spec.mixed_precision else torch.float32
        self.precision = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        self._scaler, self._hook = torch.GradScaler(device.type, enabled=dtype == torch.float16), hook
        self._parameters, self._views = parameters, [_as_stored(tensor.detach(), tensor) for tensor in parameters]
        self._optimiser = (
            torch.optim.SGD(self._views, learning_rate, spec.momentum, weight_decay=spec.weight_decay)
            if spec.optimizer == "sgd"
            else torch.optim.AdamW(self._views, learning_rate, weight_decay=spec.weight_decay, fused=True)
        )
        warmup = min(spec.warmup_steps or 1, steps)
        self._rates = (learning_rate * min(1, step / warmup) for step in count(1))

    def scaled(self, loss: Tensor) -> Tensor:
        """The loss whose gradients `step` expects."""
        return self._scaler.scale(loss)

    def step(self, gradients: Sequence[Tensor]) -> None:
        self._set_gradients(gradients)
        if self._hook:
            self._scaler.unscale_(self._optimiser)
            for parameter, view in zip(self._parameters, self._views, strict=True):
                assert view.grad is not None
                parameter.grad = view.grad.permute(0, 3, 1, 2) if _is_channels_last(parameter) else view.grad
            self._hook()
            self._set_gradients([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        self._optimiser.param_groups[0]["lr"] = next(self._rates)
        self._scaler.step(self._optimiser)
        self._scaler.update()

    def _set_gradients(self, gradients: Sequence[Tensor]) -> None:
        for view, parameter, gradient in zip(self._views, self._parameters, gradients, strict=True):
            view.grad = _as_stored(gradient, parameter).contiguous()


def batches(order: np.ndarray, size: int, drop_last: bool = False) -> list[np.ndarray]:
    """Splits an epoch. A last batch of one joins the one before, as BatchNorm would learn nothing sound from it."""
    if drop_last and len(order) > size:
        order = order[: len(order) - len(order) % size]
    return np.split(order, range(size, len(order) - (size > 1), size))


def batch_loss(network: Network, spec: TrainSpec, settings: Settings, own: np.ndarray | None = None) -> Loss:
    """The problem's loss as a mean over a batch. Class weights and logit adjustment need the site's `own` targets."""
    problem, gamma = problem_of(network.card), spec.focal_gamma if settings.loss == "focal" else 0
    table, adjusted, on_device = None, None, partial(torch.tensor, dtype=torch.float32, device=network.device)
    if own is not None and spec.class_weights:
        table = on_device(problem.balancing_weights(own))
    if own is not None and spec.logit_adjustment:
        adjusted = adjustment(own, len(network.card.classes), network.device)

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        losses = problem.loss(adjusted(outputs) if adjusted else outputs, targets, gamma, spec.label_smoothing)
        if table is None:
            return losses.mean()
        weights = table.gather(0, targets.long())
        return (weights * losses).sum() / weights.sum()

    return loss


def _as_stored(tensor: Tensor, parameter: Tensor) -> Tensor:
    """A view in the parameter's memory order.

    Otherwise the fused optimiser would transpose each channels-last gradient, which takes longer than its own work.
    """
    return tensor.permute(0, 2, 3, 1) if _is_channels_last(parameter) else tensor


def _is_channels_last(parameter: Tensor) -> bool:
    return parameter.ndim == 4 and not parameter.is_contiguous()
