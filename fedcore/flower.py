"""Records a federation that stays on Flower, so that fedcore can trace its predictions to the clients, and audit it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedcore.analyses.census.geometry import agree_on_resampling
from fedcore.analyses.training.trainable import trainable_of
from fedcore.core.errors import InputError
from fedcore.local.code_files import with_code_pinned
from fedcore.models.classifier import Weights
from fedcore.runs.recording import Recorder, SiteModel
from fedcore.spec.loading import as_text, experiment_from

__all__ = ["record"]

Strategy = TypeVar("Strategy")
Named = Callable[[Sequence[np.ndarray]], Weights]  # gives Flower's arrays the names of the model's tensors


def record(
    strategy: Strategy,
    folder: str | os.PathLike[str],
    *,
    model: Mapping[str, Any],
    classes: Sequence[str],
    keep_rounds: int = 1,
) -> Strategy:
    """Makes a Flower strategy write each client's updates to a folder, after every round. It aggregates as before.

    Args:
        strategy: One of `flwr.serverapp.strategy` or of `flwr.server.strategy`, or your own.
        folder: A new folder, which `fedcore trace`, `explain`, `predict` and `evaluate` then take for a run folder.
        model: An Experiment's `model` section, whose name is the clients' network as FILE.py:NAME or plugin:NAME.
        classes: The name of each of the network's outputs.
        keep_rounds: The number of latest rounds of which each client's update is kept, for `fedcore trace --round`.

    Returns:
        The same strategy.

    Example:
        >>> record(FedAvg(), "recorded", model={"name": "task.py:Net", "imageSize": 32}, classes=["cat", "dog"])
    """
    from fedcore.models.factory import starting_classifier

    written = {"dataset": "flower", "model": model, "train": {}, "provenance": {"keepRounds": keep_rounds}}
    experiment = experiment_from(as_text({"metadata": {"name": "flower"}, "spec": written | {"classes": classes}}))
    spec = (experiment := with_code_pinned(experiment, Path())).spec
    if not (spec.model.is_plugin and spec.train and spec.classes):
        raise InputError("model.name must be the clients' own network, as FILE.py:NAME or plugin:NAME.")
    start = starting_classifier(spec, spec.classes, resampling=agree_on_resampling({"": None}, spec.model, False))
    recorder = Recorder(
        Path(folder).absolute(), experiment, start, trainable_of(start, spec.train).layout(start.weights)
    )

    def named(arrays: Sequence[np.ndarray]) -> Weights:
        if [array.shape for array in arrays] != [own.shape for own in start.weights.values()]:
            raise InputError(f"Flower's arrays are not the state dict of {model['name']}. Name the clients' network.")
        return {name: array.astype(own.dtype) for (name, own), array in zip(start.weights.items(), arrays, strict=True)}

    (_follow_messages if hasattr(strategy, "aggregate_train") else _follow_results)(strategy, recorder, named)
    return strategy


def _follow_messages(strategy: Any, recorder: Recorder, named: Named) -> None:
    """Wraps a strategy of `flwr.serverapp.strategy`, whose clients reply with messages."""
    configure, aggregate, sent = strategy.configure_train, strategy.aggregate_train, Weights()

    def configure_train(server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        sent.update(named(arrays.to_numpy_ndarrays()))
        return configure(server_round, arrays, config, grid)

    def aggregate_train(server_round: int, replies: Iterable[Any]) -> Any:
        arrays, metrics = aggregate(server_round, replies := list(replies))
        sites = dict[str, SiteModel]()
        for reply in (reply for reply in replies if arrays and not reply.has_error()):
            records = (*reply.content.metric_records.values(), *reply.content.config_records.values())
            said, (own,) = {k: v for one in records for k, v in one.items()}, reply.content.array_records.values()
            examples = said.get(getattr(strategy, "weighted_by_key", "num-examples"), 1)
            sites[_name(said, reply.metadata.src_node_id, sites)] = SiteModel(named(own.to_numpy_ndarrays()), examples)
        if sites:
            recorder.add_round(server_round, sent, sites, named(arrays.to_numpy_ndarrays()))
        return arrays, metrics

    strategy.configure_train, strategy.aggregate_train = configure_train, aggregate_train


def _follow_results(strategy: Any, recorder: Recorder, named: Named) -> None:
    """Wraps a strategy of `flwr.server.strategy`, whose clients reply with a `FitRes`."""
    from flwr.common import parameters_to_ndarrays

    configure, aggregate, sent = strategy.configure_fit, strategy.aggregate_fit, Weights()

    def configure_fit(server_round: int, parameters: Any, client_manager: Any) -> Any:
        sent.update(named(parameters_to_ndarrays(parameters)))
        return configure(server_round, parameters, client_manager)

    def aggregate_fit(server_round: int, results: list[Any], failures: list[Any]) -> Any:
        parameters, metrics = aggregate(server_round, results, failures)
        sites = dict[str, SiteModel]()
        for client, result in results if parameters else ():
            own = SiteModel(named(parameters_to_ndarrays(result.parameters)), result.num_examples)
            sites[_name(result.metrics, client.cid, sites)] = own
        if sites:
            recorder.add_round(server_round, sent, sites, named(parameters_to_ndarrays(parameters)))
        return parameters, metrics

    strategy.configure_fit, strategy.aggregate_fit = configure_fit, aggregate_fit


def _name(said: Mapping[str, Any], node: object, taken: Mapping[str, object]) -> str:
    """What a client calls itself in its reply, or else its node's id."""
    name = str(said.get("site", said.get("partition-id", node)))[:100]
    return f"{name} ({node})" if name in taken else name
