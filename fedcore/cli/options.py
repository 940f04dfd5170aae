"""The arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The --out folder of a finished run.")]
Inputs = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Files or folders. For a text model, also texts.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AtSite = Annotated[str | None, typer.Option(metavar="NAME", help="With train.personalize: use this site's own layers.")]
AskTheSites = Annotated[  # never from the environment, as something of the input then leaves
    str | None,
    typer.Option("--hub", metavar="URL", help="Under secure aggregation: send the sites each input's gradient."),
]
HubOption = Annotated[
    str | None,
    typer.Option("--hub", metavar="URL", envvar="FEDCORE_HUB", help="A hub's folder, a submitter's file, or a URL."),
]
Out = Annotated[Path, typer.Option("--out", metavar="RUN", help="The run folder. The same command resumes it.")]
Limit = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Read only a sample of N examples of each dataset.")
]


def place_for_pictures(given: Path | None, default: str, folder: Path) -> Path:
    """Where a command writes pictures of patients. Its default is never the part of a run folder that is passed on."""
    from fedcore.cli.printing import err
    from fedcore.report.layout import PRIVATE, is_in_safe_part, make_private_folder

    if given is None:
        is_inside = is_in_safe_part(Path(default), folder)
        return make_private_folder(folder) / "requested" / default if is_inside else Path(default)
    if is_in_safe_part(given, folder):
        err(f"Warning: {given} shows real images, and is not under {folder / PRIVATE}. Do not pass it on.")
    return given
