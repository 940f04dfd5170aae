"""What the commands that run a federation on this machine share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.model import limit_threads
from fedcore.cli.printing import out, print_outcome
from fedcore.cli.stopping import stoppable
from fedcore.errors import duration

if TYPE_CHECKING:
    from fedcore.local.sources import Sources
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment

Out = Annotated[Path, typer.Option("--out", metavar="RUN", help="The run folder. The same command resumes it.")]
Limit = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Read only a sample of N examples of each dataset.")
]


def launch(experiment: "Experiment", sources: "Sources", folder: Path, upload: "Upload | None" = None) -> None:
    from fedcore.local.launch import run_locally
    from fedcore.local.progress import ProgressLine

    with stoppable("Stopped. The same command resumes."), ProgressLine() as progress:
        run_locally(experiment, sources, folder, progress, upload)
    print_outcome(folder)


def rehearse(experiment: "Experiment", sources: "Sources", upload: "Upload | None") -> None:
    from fedcore.local.launch import estimate_locally
    from fedcore.local.progress import ProgressLine

    limit_threads()
    with stoppable("Stopped."), ProgressLine() as progress:
        seconds, memory, disk = estimate_locally(experiment, sources, progress, upload)
    for stage, time in [*seconds.items(), ("In all", sum(seconds.values()))]:
        out(f"{stage:24}{duration(time):>8}")
    out(f"{'Memory':24}{memory / 10**9:5.1f} GB\n{'Disk':24}{disk / 10**9:5.1f} GB")
    out("These are estimates for this machine, from a few examples. Nothing was run.")
