"""Loads the sites' updates from a run folder, and makes the function that traces inputs with them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedcore.analyses.provenance.rankings import Trace
from fedcore.core.errors import InputError, listing
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.contributions import Contributions, OwnContribution, Query
from fedcore.models.inputs import Input
from fedcore.runs import migrations
from fedcore.runs.folder import checked_at_site, is_site_copy, read_experiment, read_model, read_site_copy, read_summary
from fedcore.runs.integrity import Digests
from fedcore.runs.layout import PRIVATE, SITES, contributions_file, has_old_layout, private_part, records_folder
from fedcore.runs.recording import is_recording, recorded_contributions

Tracer = Callable[[Iterable[Input]], Iterator[Trace]]
Relay = Callable[[Query], dict[str, np.ndarray]]  # gives each site's scores
TO_KEEP_UPDATES = (
    'The hub keeps them only if all sites consent to single updates, in a run without "secureAggregation: true".'
)


def read_contributions(folder: Path, model: Classifier, number: int | None = None) -> Contributions:
    """The sites' contributions in one round, or by default over the whole run."""
    summary = read_summary(folder)
    if summary["train"] is None:
        raise InputError(f"The model of {folder} was trained elsewhere, so there are no sites' updates to trace.")
    if not summary["train"]["bestRound"]:
        raise InputError(f"The run in {folder} kept its starting model, so no site's update is in it.")
    if summary["provenance"] is None:
        raise InputError(f'The run in {folder} kept no updates. Add "provenance: {{}}" to its spec, and run it again.')
    if number is not None and summary["provenance"]["keptAt"]:
        raise InputError(
            f"Secure aggregation hid each round's single updates. {TO_KEEP_UPDATES} "
            "Leave out --round to trace the whole run."
        )
    if number is not None and number not in (kept := summary["provenance"]["rounds"]):
        had = f"It has those of round {listing(map(str, reversed(kept)))}" if kept else "It has those of no round"
        raise InputError(
            f"The run did not keep the single updates of round {number}. {had}: spec.provenance.keepRounds says how "
            "many are kept. Leave out --round to trace over the whole run."
        )
    path = Digests(folder, summary).check(private_part(folder, summary) / contributions_file(number))
    found = Contributions.load(path, model.weights)
    if has_old_layout(summary) and number is None:
        migrations.check_whole_run(found, model, summary, read_experiment(folder).spec, path)
    elif has_old_layout(summary) and number is not None:
        migrations.check_round(found, number, summary, path)
    if not (found.sites or summary["provenance"]["keptAt"]):  # masked updates under a server optimiser
        raise InputError(" ".join(summary["provenance"].get("notTraced") or ["The run kept no site's updates."]))
    return found


def tracer_of(
    folder: Path, number: int | None, by_layer: bool, relay: Relay | None = None, label: str | None = None
) -> tuple[ModelConfig, Tracer]:
    """The model's config and a function that traces inputs. `relay` queries sites that keep their own updates."""
    model = read_model(folder)
    chosen = model.card.chosen_class(label)
    if is_site_copy(folder):
        if not (home := read_site_copy(folder)).keepers or number is not None:
            raise InputError("The sites' updates are not at this site. Whoever pulled the run can trace an input.")
        path = checked_at_site(folder, home, folder / contributions_file(None))
        contributions = Contributions.load(path, model.weights)
        kept_at: Any = {"run": home.run, "sites": home.keepers}
    elif is_recording(folder):
        contributions, kept_at = recorded_contributions(folder, model, number), None
    else:
        contributions = read_contributions(folder, model, number)
        kept_at = read_summary(folder)["provenance"]["keptAt"]
    if kept_at and by_layer:
        raise InputError("Under secure aggregation a site gives one number for an input. Leave out --layers.")
    if kept_at and not (relay or _has_site_files(folder)):
        raise InputError(
            f'The run in {folder} left each site\'s updates at that site. Give "fedcore trace" their --hub.'
        )
    from fedcore.analyses.provenance.tracing import trace_at_sites, trace_round, trace_whole_run

    def ask(gradients: np.ndarray) -> dict[str, np.ndarray]:
        if relay and not _has_site_files(folder):
            return relay(Query(**kept_at, gradients=gradients))
        return {
            site: _own_contribution(folder, site, kept_at["run"]).scores(gradients, True) for site in kept_at["sites"]
        }

    if kept_at:
        return model.card, partial(trace_at_sites, model, contributions, ask, len(kept_at["sites"]), chosen=chosen)
    tracing = trace_whole_run if number is None else trace_round
    return model.card, partial(tracing, model, contributions, by_layer=by_layer, chosen=chosen)


def can_trace_here(folder: Path, warn: Callable[[str], object]) -> bool:
    """Whether this folder can trace without a hub. It warns if the run kept the updates and this copy lacks them."""
    if is_recording(folder):
        return (folder / PRIVATE).exists()
    if is_site_copy(folder) or not (summary := read_summary(folder, so_far=True))["provenance"]:
        return False
    if not (path := private_part(folder, summary) / contributions_file(None)).exists():
        warn(f"Leaving out the sites that taught it, as {path} is not there.")
        return False
    if summary["provenance"]["keptAt"]:
        return _has_site_files(folder)
    return bool(Contributions.load(Digests(folder, summary).check(path), read_model(folder).weights).sites)


def _has_site_files(folder: Path) -> bool:
    """Whether the sites' own contribution files are here, as they are for a run on one machine."""
    return any(file for place in (folder, folder / PRIVATE) for file in (place / SITES).glob("*/account.*"))


def _own_contribution(folder: Path, site: str, run: str) -> OwnContribution:
    summary = read_summary(folder)
    records = records_folder(private_part(folder, summary), site)
    for path in records.glob("account.*"):
        Digests(folder, summary).check(path)
    try:
        return OwnContribution.load(records, run)
    except InputError:
        raise InputError(f"{records} lacks the site's summed updates. Copy it from the run that made it.") from None
