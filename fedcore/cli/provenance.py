"""The commands for provenance and unlearning: `trace` and `undo`."""

import os
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from fedcore.cli import hub
from fedcore.cli.common import (
    AsJson,
    AskTheSites,
    Inputs,
    Out,
    RunFolder,
    at,
    err,
    limit_threads,
    out,
    relayed,
    shortened,
    sites_in_words,
)
from fedcore.cli.models import answering
from fedcore.cli.run import launch
from fedcore.core.errors import InputError

LAYERS_SHOWN = 5

commands = typer.Typer()


@commands.command()
def trace(
    folder: RunFolder,
    inputs: Inputs,
    number: Annotated[int | None, typer.Option("--round", metavar="R", help="By TraceFL, in one kept round.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Break each site's score down by layer.")] = False,
    as_json: AsJson = False,
    address: AskTheSites = None,
) -> None:
    """Rank the sites by how much they taught the model each prediction."""
    limit_threads()
    from fedcore.runs.inference import tracer_of

    config, tracer = tracer_of(folder, number, layers, partial(relayed, folder, address) if address else None)
    with answering(config, inputs, as_json) as (readable, rows):
        for found in tracer(readable):
            rows.append(asdict(found, dict_factory=lambda fields: {k: v for k, v in fields if v is not None}))
            if not as_json:
                out(f"{shortened(found.input)}: {found.label}\n{sites_in_words(found)}")
            if not as_json and (parts := found.sites[0].layers):
                largest = sorted(parts, key=lambda layer: -abs(parts[layer]))[:LAYERS_SHOWN]
                out(f"  {found.sites[0].site} by layer: {', '.join(f'{at} {parts[at]:+.3f}' for at in largest)}")


@commands.command()
def undo(
    folder: RunFolder,
    site: Annotated[str, typer.Option(metavar="NAME", help="The site to take out.")],
    new_folder: Out,
    rounds: Annotated[int, typer.Option(min=1, max=1_000_000, help="Of repair, by the other sites.")] = 3,
    address: Annotated[str | None, typer.Option("--hub", metavar="URL", help="Repair at a hub's sites.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="Where the data, or one site's, has moved to.")
    ] = None,
) -> None:
    """Subtract one site's contribution, and repair the model without it. It is an approximation, not erasure."""
    from fedcore.local.uploads import repair_of, sources_of
    from fedcore.local.workspace import Workspace

    if address and data:
        raise InputError("Give either --hub or --data: a hub's sites know where their own data is.")
    experiment, upload = repair_of(folder, site, rounds)
    if not address and (sources := sources_of(folder)):
        launch(experiment, sources.moved(data or []), new_folder, upload)
        return
    if data or not (address := address or os.environ.get("FEDCORE_HUB")):
        raise InputError(
            f"The run in {folder} was not made here, and repair needs its sites. Name their hub with --hub."
        )
    Workspace(new_folder).identity()
    at(address, lambda control: control.submit(experiment, upload))
    err(f'The hub runs the repair as "{experiment.metadata.name}". The same command follows it again.')
    hub.until_success(experiment.metadata.name, address)
    hub.pull(experiment.metadata.name, new_folder, address)
