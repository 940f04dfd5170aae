"""A run folder's contributions, for tracing and undoing. Whoever has these files has each site's updates."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedcore.errors import InputError, listing
from fedcore.handing_back import HOME
from fedcore.models.accounts import OwnAccount, Query
from fedcore.models.classifier import Card, Classifier
from fedcore.models.contributions import Contributions
from fedcore.models.inputs import Input
from fedcore.provenance.traces import Trace
from fedcore.report.folder import (
    SITES,
    contributions_file,
    read_experiment,
    read_home,
    read_model,
    read_summary,
    records_folder,
)

Tracer = Callable[[Iterable[Input]], Iterator[Trace]]
Relay = Callable[[Query], dict[str, np.ndarray]]  # gives each site's scores


def read_contributions(folder: Path, model: Classifier, number: int | None = None) -> Contributions:
    """Of one round, or by default of the whole run."""
    summary = read_summary(folder)
    if summary["train"] is None:
        raise InputError(f"The model of {folder} was trained elsewhere, so there are no sites' updates to trace.")
    if summary["provenance"] is None:
        raise InputError(f'The run in {folder} kept no updates. Add "provenance: {{}}" to its spec, and run it again.')
    if number is not None and summary["privacy"]["secureAggregation"]:
        raise InputError(
            "Secure aggregation hid each round's single updates. Leave out --round to trace the whole run."
        )
    if number is not None and number not in (kept := summary["provenance"]["rounds"]):
        had = f"It has those of round {listing(map(str, reversed(kept)))}" if kept else "It has those of no round"
        raise InputError(
            f"The run did not keep the single updates of round {number}. {had}: spec.provenance.keepRounds says how "
            "many are kept. Leave out --round to trace over the whole run."
        )
    if not (path := folder / contributions_file(number)).exists():
        raise InputError(f"{path} is not there. Copy it from the run that made it, if its owner will share it.")
    return Contributions.load(path, model.weights)


def tracer_of(folder: Path, number: int | None, by_layer: bool, relay: Relay | None = None) -> tuple[Card, Tracer]:
    """`relay` reaches a hub's sites, for a run whose accounts they keep."""
    model = read_model(folder)
    if (folder / HOME).exists():
        if not (home := read_home(folder)).keepers or number is not None:
            raise InputError("The sites' updates are not at this site. Whoever pulled the run can trace an input.")
        contributions = Contributions.load(folder / contributions_file(None), model.weights)
        kept_at: Any = {"run": home.run, "sites": home.keepers}
    else:
        contributions = read_contributions(folder, model, number)
        kept_at = read_summary(folder)["provenance"].get("keptAt")
    if kept_at and by_layer:
        raise InputError("Under secure aggregation a site gives one number for an input. Leave out --layers.")
    if kept_at and not (relay or has_accounts(folder)):
        raise InputError(
            f'The run in {folder} left each site\'s updates at that site. Give "fedcore trace" their --hub.'
        )
    from fedcore.provenance.tracing import at_the_sites, in_one_round, over_the_run

    def ask(gradients: np.ndarray) -> dict[str, np.ndarray]:
        if relay and not has_accounts(folder):
            return relay(Query(**kept_at, gradients=gradients))
        return {site: _own_account(folder, site, kept_at["run"]).scores(gradients, True) for site in kept_at["sites"]}

    if kept_at:
        return model.card, partial(at_the_sites, model, contributions, ask)
    tracing = over_the_run if number is None else in_one_round
    return model.card, partial(tracing, model, contributions, by_layer=by_layer)


def can_trace_here(folder: Path) -> bool:
    is_secure = read_experiment(folder).spec.privacy.secure_aggregation
    return (folder / contributions_file(None)).exists() and (not is_secure or has_accounts(folder))


def has_accounts(folder: Path) -> bool:
    """A run on one machine has its sites' folders in its own."""
    return any((folder / SITES).glob("*/account.*"))


def _own_account(folder: Path, site: str, run: str) -> OwnAccount:
    try:
        return OwnAccount.load(records_folder(folder, site), run)
    except InputError:
        raise InputError(f"{records_folder(folder, site)} has no account. Copy it from the run that made it.") from None
