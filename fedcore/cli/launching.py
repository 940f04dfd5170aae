"""What the commands that run a federation on this machine share."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedcore.cli.outcome import print_outcome
from fedcore.cli.printing import err, out
from fedcore.cli.starting import limit_threads
from fedcore.cli.stopping import stoppable
from fedcore.errors import duration

if TYPE_CHECKING:
    from fedcore.local.sources import Sources
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment


def launch(experiment: "Experiment", sources: "Sources", folder: Path, upload: "Upload | None" = None) -> None:
    from fedcore.local.launch import run_locally
    from fedcore.local.progress import ProgressLine
    from fedcore.report.layout import MODEL, SUMMARY_SO_FAR

    try:
        with stoppable("Stopped. The same command resumes."), ProgressLine() as progress:
            run_locally(experiment, sources, folder, progress, upload)
    finally:
        if (folder / SUMMARY_SO_FAR).exists():
            err(f'The model is in {folder / MODEL}, and "fedcore predict", "export" and "report" can use it already.')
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
