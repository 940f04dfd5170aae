"""Which of a model's tensors training changes. It is worked out once, so that aggregation needs no torch."""

from typing import Annotated

from fedcore.core.errors import InputError
from fedcore.core.values import IfSet, Value
from fedcore.models.classifier import Classifier, Weights
from fedcore.models.contributions import Layout
from fedcore.spec.train import TrainSpec


class Trainable(Value):
    """The names of the tensors that are trained. A counter such as BatchNorm's is left out, as it has no average."""

    parameters: list[str]
    statistics: list[str] = []  # noqa: RUF012  (float buffers)
    personal: list[str] = []  # noqa: RUF012  (those of either kind that each site keeps for itself)
    has_fixed_features: bool = False  # does the whole backbone stay as it is?
    has_fixed_statistics: Annotated[bool, IfSet] = False  # with noise they must, as no clipping would bound them

    def layout(self, weights: Weights) -> Layout:
        parameters, statistics = ({n: weights[n].shape for n in names} for names in (self.parameters, self.statistics))
        return Layout(parameters=parameters, statistics=statistics)


def trainable_of(model: Classifier, spec: TrainSpec, is_noisy: bool = False) -> Trainable:
    from torch import nn

    from fedcore.models.networks import network_of

    network, has_fixed_statistics = network_of(model), is_noisy or spec.freeze_batch_norm
    trained: tuple[str, ...] = ("",) if spec.trains_backbone else ("neck.", f"{network.head_name()}.")
    if spec.lora and (adapters := model.card.adapters):
        trained += tuple(f"{layer}.lora_" for layer in adapters.layers)
    learns = {name: tensor.requires_grad for name, tensor in network.named_parameters(remove_duplicate=False)}
    changing = [
        name
        for name, tensor in network.state_dict().items()  # in the network's order, which a file does not keep
        if tensor.is_floating_point() and name.startswith(trained) and learns.get(name, not has_fixed_statistics)
    ]
    if not any(name in learns for name in changing):
        raise InputError(f"{model.card.architecture} has no weight that can be trained. Remove spec.train.")
    kept: tuple[str, ...] = (f"{network.head_name()}.",) if spec.personalize == "head" else ()
    if spec.personalize == "batchnorm":
        kept = tuple(
            f"{at}." for at, part in network.named_modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)
        )
        if not kept:
            raise InputError(f'spec.train.personalize: {model.card.architecture} has no BatchNorm. Choose "head".')
    return Trainable(
        parameters=[name for name in changing if name in learns],
        statistics=[name for name in changing if name not in learns],
        personal=[name for name in changing if name.startswith(kept)],
        has_fixed_features=not (model.card.segments or any(name.startswith("backbone.") for name in changing)),
        has_fixed_statistics=has_fixed_statistics,
    )
