"""Runs the user's own training: a `LocalTrainer`, a plain function, or a Flower `NumPyClient`.

The last two know nothing of fedcore, so each of their parameters is filled in by its name. This module imports torch.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedcore.analyses.training.own_parts import as_expected
from fedcore.analyses.training.trainer import LocalTrainer, Sample, TrainContext, TrainStats
from fedcore.core import own_code
from fedcore.core.errors import InputError
from fedcore.models.networks import Network

MEASURED_BATCHES = 8  # on which the loss is measured, if the user's code reports none
KEYS = {"image": 0, "img": 0, "input": 0, "label": 1, "target": 1}


class Batch(tuple[Tensor, Tensor]):
    """Inputs and targets, which unpack as a pair and can be looked up as in MONAI's and Flower's examples."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(KEYS[key] if isinstance(key, str) else key)


def fit_with_own(
    model: nn.Module, network: Network, data: Dataset[Sample], context: TrainContext, site: str
) -> TrainStats:
    """`model` is the network as a `LocalTrainer` sees it. Other code gets the user's own module, if there is one."""
    found, file = own_code.find(context.spec.trainer or "", "trainer")
    with own_code.in_own_code(file, "trainer"):
        if isinstance(found, type) and issubclass(found, LocalTrainer):
            return found().fit(model, data, context)
        module, loader = network.backbone if network.card.is_plugin else model, _loader(network, data, context)
        arguments = _arguments(found, dict(_offers(module, loader, context, site)))
        if hasattr(result := found(**arguments), "fit"):
            result = _fit_as_flower(getattr(result, "numpy_client", result), module, len(loader.dataset), context)  # type: ignore[arg-type]
        elif not any(given is module for given in arguments.values()):
            raise InputError('Its trainer takes no "model", so it would train none of the run\'s.')
    loss = result.item() if isinstance(result, Tensor) and result.numel() == 1 else result
    return TrainStats(loss=float(loss) if isinstance(loss, Real) else _measured_loss(model, data, context))


def _loader(network: Network, data: Dataset[Sample], context: TrainContext) -> DataLoader[Sample]:
    steps, size = iter(range(2**62)), context.spec.batch_size
    planned = context.settings.local_epochs * -(-len(data) // size)  # type: ignore[arg-type]

    def collated(samples: list[Sample]) -> Batch:
        context.progress(min(next(steps), planned - 1), planned)
        inputs, targets = map(torch.stack, zip(*samples, strict=True))
        return Batch((inputs, as_expected(targets, network.card)))

    is_lone = len(data) > size and len(data) % size == 1  # type: ignore[arg-type]  # BatchNorm fails on a batch of one
    return DataLoader(data, size, shuffle=True, collate_fn=collated, drop_last=context.spec.drop_last or is_lone)


def _offers(
    module: nn.Module, loader: DataLoader[Sample], context: TrainContext, site: str
) -> Iterator[tuple[str, object]]:
    """What a parameter gets, by a pattern for its name without underscores. Held-out data is not offered."""
    yield "model|net|network", module
    yield "(train|training|data)?(data)?loader", loader
    yield "(train|training)(data)?set|dataset", loader.dataset
    yield "(val|valid|validation|test|eval)(data)?(loader|set)", None
    yield "(local|num|n|max)?epochs", context.settings.local_epochs
    yield "lr|learningrate", context.settings.learning_rate
    yield "batchsize", context.spec.batch_size
    yield "device", next(module.parameters()).device
    yield "site", site


def _arguments(function: Callable[..., object], offers: Mapping[str, object]) -> dict[str, object]:
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if patterns := [pattern for pattern in offers if re.fullmatch(pattern, name.replace("_", "").lower())]:
            arguments[name] = offers[patterns[0]]
        elif parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        ):
            raise InputError(
                f'Its trainer needs "{name}", and fedcore gives only model, loader, dataset, epochs, lr, batch_size, '
                "device and site. Name a function that takes some of those, and calls it."
            )
    return arguments


def _fit_as_flower(client: Any, module: nn.Module, examples: int, context: TrainContext) -> object:
    """Gives the client the model's state as arrays, and loads those that it returns. The result is its loss, if any."""
    state, settings = module.state_dict(), context.settings
    config = {
        "local_epochs": settings.local_epochs,
        "lr": settings.learning_rate,
        "batch_size": context.spec.batch_size,
    }
    arrays, count, metrics = client.fit([np.array(tensor.cpu().numpy()) for tensor in state.values()], config)
    if [np.shape(array) for array in arrays] != [tuple(tensor.shape) for tensor in state.values()]:
        raise InputError(
            "Its Flower client returned other arrays than the model's state dict has. Write the client's own network "
            "as spec.model.name, in the form FILE.py:NAME."
        )
    if count > examples * settings.local_epochs:
        raise InputError(
            "Its Flower client trained on more examples than the site's training split has, so the test would be "
            "flattered. Let it take a trainloader, or mark its own splits in the site's data."
        )
    module.load_state_dict({name: torch.tensor(np.array(array)) for name, array in zip(state, arrays, strict=True)})
    return metrics.get("train_loss", metrics.get("loss"))


@torch.no_grad()
def _measured_loss(model: nn.Module, data: Dataset[Sample], context: TrainContext) -> float:
    batches = islice(DataLoader(data, context.spec.batch_size), MEASURED_BATCHES)
    return fmean(context.loss(model.eval()(batch.input), batch.target).item() for batch in batches)
