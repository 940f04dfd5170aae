"""The command that gathers pretrained models for machines with no internet."""

from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli.printing import err, out
from fedcore.cli.stopping import stoppable

models_app = typer.Typer(no_args_is_help=True, help="Gather pretrained models for machines with no internet.")


@models_app.command()
def fetch(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml")],
    folder: Annotated[Path, typer.Option("--out", metavar="FOLDER", help="It may hold other Experiments' already.")],
) -> None:
    """Copy every pretrained file that an Experiment needs into a folder, with their digests."""
    from fedcore.models import stockpile
    from fedcore.spec.loading import load_experiment

    spec = load_experiment(file).spec
    with stoppable("Stopped. The same command goes on."):
        digests = stockpile.fetch(spec, folder)
    for name, digest in digests.items():
        out(f"{digest}  {name}")
    size = sum((folder / name).stat().st_size for name in digests)
    err(f'{size / 10**6:,.0f} MB in {folder}. Name it as "models" in each site.yaml, and as FEDCORE_MODELS at the hub.')
