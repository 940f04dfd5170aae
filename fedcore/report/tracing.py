"""A run folder's contributions, for tracing and undoing. Whoever has these files has each site's updates."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from fedcore.errors import InputError, listing
from fedcore.models.classifier import Card, Classifier
from fedcore.models.contributions import Contributions
from fedcore.models.inputs import Input
from fedcore.provenance.traces import Trace
from fedcore.report.folder import contributions_file, read_model, read_summary

Tracer = Callable[[Iterable[Input]], Iterator[Trace]]


def read_contributions(folder: Path, model: Classifier, number: int | None = None) -> Contributions:
    """Of one round, or by default of the whole run."""
    summary = read_summary(folder)
    if summary["train"] is None:
        raise InputError(f"The model of {folder} was trained elsewhere, so there are no sites' updates to trace.")
    if summary["provenance"] is None:
        raise InputError(f'The run in {folder} kept no updates. Add "provenance: {{}}" to its spec, and run it again.')
    if number is not None and number not in (kept := summary["provenance"]["rounds"]):
        had = f"It has those of round {listing(map(str, reversed(kept)))}" if kept else "It has those of no round"
        raise InputError(
            f"The run did not keep the single updates of round {number}. {had}: spec.provenance.keepRounds says how "
            "many are kept. Leave out --round to trace over the whole run."
        )
    if not (path := folder / contributions_file(number)).exists():
        raise InputError(f"{path} is not there. Copy it from the run that made it, if its owner will share it.")
    return Contributions.load(path, model.weights)


def tracer_of(folder: Path, number: int | None, by_layer: bool) -> tuple[Card, Tracer]:
    contributions = read_contributions(folder, model := read_model(folder), number)
    from fedcore.provenance.tracing import in_one_round, over_the_run

    return model.card, partial(
        over_the_run if number is None else in_one_round, model, contributions, by_layer=by_layer
    )
