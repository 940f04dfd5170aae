"""What the commands that run a federation on this machine share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.printing import print_outcome
from fedcore.cli.stopping import stoppable

if TYPE_CHECKING:
    from fedcore.local.sources import Sources
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment

Out = Annotated[Path, typer.Option("--out", metavar="RUN", help="The run folder. The same command resumes it.")]


def launch(experiment: "Experiment", sources: "Sources", folder: Path, upload: "Upload | None" = None) -> None:
    from fedcore.cli.progress import ProgressLine
    from fedcore.local.launch import run_locally

    with stoppable("Stopped. The same command resumes."), ProgressLine() as progress:
        run_locally(experiment, sources, folder, progress, upload)
    print_outcome(folder)
