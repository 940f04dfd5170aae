"""The `fedcore` command. Each command imports what it needs, so that the others, and --help, start at once."""

import errno
import gc
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli import concepts, hub, models, provenance, sites, submitters
from fedcore.cli import data as data_commands
from fedcore.cli.common import Limit, Out, RunFolder, Stopped, err, out, stoppable
from fedcore.cli.run import launch, rehearse
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.process import collect_rarely

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(data_commands.commands)
app.add_typer(models.commands)
app.add_typer(provenance.commands)
app.add_typer(hub.commands)
app.add_typer(hub.hub_app, name="hub")
app.add_typer(sites.site_app, name="site")
app.add_typer(submitters.submitter_app, name="submitter")
app.add_typer(models.models_app, name="models")
app.add_typer(concepts.concepts_app, name="concepts")
app.add_typer(data_commands.data_app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        out(f"fedcore {version('fedcore-xai')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train one classifier across sites, and learn where it looks, what it relies on, and who taught it that."""


@app.command()
def demo(folder: Out = Path("runs/demo")) -> None:
    """Train and explain a model on synthetic scenes, in which one of three sites has planted a shortcut."""
    from fedcore.core.files import cache_folder
    from fedcore.demo import scenes
    from fedcore.local.sources import Sources
    from fedcore.spec.loading import load_experiment

    experiment = load_experiment(Path(scenes.__file__).with_name("experiment.yaml"))
    err((experiment.metadata.annotations or {})["description"])
    sites = scenes.write_scenes(cache_folder() / "demo")
    launch(experiment, Sources(sites), folder)
    out(f"Scenes: {cache_folder() / 'demo'}")


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml")],
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="RUN", help="The run folder. The same command resumes it.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Class folders, a table, an .npz file or a dataset file.")] = None,
    sites: Annotated[int | None, typer.Option(min=1, max=10_000, help="How many sites to deal --data to.")] = None,
    split: Annotated[
        str | None,
        typer.Option(help="How to deal it: iid (the default), dirichlet:0.5, quantity:0.5, feature:0.5, overlap:10."),
    ] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME=PATH", help="A site's own data. Repeat it.")] = None,
    limit: Limit = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate the time and memory.")] = False,
) -> None:
    """Run a federation on this machine."""
    from fedcore.local.sources import Sources
    from fedcore.local.uploads import files_of
    from fedcore.spec.loading import load_experiment

    if not (folder or dry_run):
        raise InputError("Say where the run is to go, with --out RUN.")
    experiment = load_experiment(file)
    sources = Sources.given(experiment.spec, data, sites, split, site or [], limit)
    if folder and not dry_run:
        launch(experiment, sources, folder, files_of(experiment, file.parent, err))
    else:
        rehearse(experiment, sources, files_of(experiment, file.parent, err))


@app.command()
def report(
    folder: RunFolder,
    with_pictures: Annotated[
        bool, typer.Option("--with-pictures", help="Write one file that holds the pictures, under RUN/private/.")
    ] = False,
) -> None:
    """Rebuild a run's report.html and tables. While the run is going, they show it as far as it has come."""
    from fedcore.local.results import report_on
    from fedcore.runs.folder import rebuild_report

    with stoppable("Stopped."):
        out(str(rebuild_report(folder, with_pictures=True) if with_pictures else report_on(folder)))
    if with_pictures:
        err("It shows real images. Share it only as you would the data.")


def main() -> None:
    collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a name's script
    try:
        app(prog_name="fedcore")
    except SystemExit as ending:
        if ending.code == 130 and not isinstance(ending.__context__, Stopped):  # typer ends in silence on Ctrl-C
            err("Stopped.")
        raise
    except FedcoreError as error:
        err(str(error))
        sys.exit(error.exit_status)
    except OSError as error:  # a full disk, or a folder that may not be written
        advice = 'Raise "ulimit -n"' if error.errno == errno.EMFILE else "Put that right"
        err(f"{error.filename or 'fedcore'}: {error.strerror or error}. {advice}, and give the command again.")
        sys.exit(1)
    except MemoryError:
        err("fedcore ran out of memory. Free some, or use less data or a smaller model, and give the command again.")
        sys.exit(1)
    finally:
        gc.freeze()  # which spares the exit a search for cycles
