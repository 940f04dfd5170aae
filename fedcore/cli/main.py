"""The `fedcore` command. Each command imports what it needs, so that the others, and --help, start at once."""

import errno
import gc
import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli import compare, concepts, console, evaluate, hub, members, models
from fedcore.cli import data as data_commands
from fedcore.cli.common import From, Limit, Mlflow, Out, RunFolder, Stopped, at, err, out, stoppable
from fedcore.cli.run import launch, log_to_mlflow, print_estimate, print_sweep
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.process import collect_rarely

if TYPE_CHECKING:
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(data_commands.commands)
app.add_typer(models.commands)
app.add_typer(evaluate.commands)
app.add_typer(compare.commands)
app.add_typer(hub.commands)
app.add_typer(console.commands)
app.add_typer(hub.hub_app, name="hub")
app.add_typer(members.site_app, name="site")
app.add_typer(members.submitter_app, name="submitter")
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


REPAIR_ROUNDS = 3


@app.command()
def demo(folder: Out = Path("runs/demo")) -> None:
    """Train a model on synthetic scenes, find the shortcut that one of three sites has planted, and repair it."""
    from fedcore.core.files import cache_folder
    from fedcore.demo import scenes
    from fedcore.local.sources import Sources
    from fedcore.local.uploads import repair_of
    from fedcore.runs.folder import read_summary
    from fedcore.spec.loading import load_experiment

    experiment = load_experiment(Path(scenes.__file__).with_name("experiment.yaml"))
    err((experiment.metadata.annotations or {})["description"])
    sites = scenes.write_scenes(cache_folder() / "demo")
    launch(experiment, Sources(sites), folder)
    if ids := [shortcut["id"] for shortcut in read_summary(folder)["shortcuts"]]:
        repaired = folder.resolve().with_name(f"{folder.resolve().name}-repaired")
        out('\nRepairing the model, as "fedcore repair" does.')
        repair, upload = repair_of(folder, ids, REPAIR_ROUNDS)
        brief = repair.spec.model_copy(update={"concepts": None, "provenance": None})
        _run_at_the_same_sites(folder, repair.model_copy(update={"spec": brief}), upload, repaired, None, None)
    out(f"Scenes: {cache_folder() / 'demo'}")


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml")],
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="RUN", help="The run folder. The same command resumes it.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Class folders, a table, an .npz file or a dataset file.")] = None,
    sites: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="How many sites to partition --data among.")
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(help="The partition: iid (the default), dirichlet:0.5, quantity:0.5, feature:0.5, overlap:10."),
    ] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME=PATH", help="A site's own data. Repeat it.")] = None,
    limit: Limit = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate the time and memory.")] = False,
    earlier: From = None,
    mlflow: Mlflow = None,
) -> None:
    """Run a federation on this machine. An Experiment that lists several values for a setting makes a sweep."""
    from fedcore.local.planning import planned
    from fedcore.local.sources import Sources
    from fedcore.local.uploads import sources_going_on
    from fedcore.runs.mlflow import tracking_address
    from fedcore.spec.sweep import load_variants, settings_in_words

    if not (folder or dry_run):
        raise InputError("Say where the run is to go, with --out RUN.")
    variants, store, finished = load_variants(file), tracking_address(mlflow), []
    has_data = any((data, sites, split, site, limit))
    for one in planned(variants, file.parent, earlier, err):
        given = (
            Sources.given(one.experiment.spec, data, sites, split, site or [], limit)
            if has_data or not earlier
            else None
        )
        sources = sources_going_on(earlier, given) if earlier else given
        assert sources
        if one.values:
            err(f"\n{one.experiment.metadata.name}: {settings_in_words(one.values)}")
        if folder and not dry_run:
            launch(one.experiment, sources, one.folder_in(folder), one.upload)
            log_to_mlflow(one.folder_in(folder), store)
            finished.append((one.folder_in(folder), one.values))
        else:
            print_estimate(one.experiment, sources, one.upload)
    if len(finished) > 1:
        print_sweep(finished)


@app.command()
def report(
    folder: RunFolder,
    with_pictures: Annotated[
        bool, typer.Option("--with-pictures", help="Write one file that holds the pictures, under RUN/private/.")
    ] = False,
    dossier: Annotated[
        bool, typer.Option("--dossier", help="Write a model card, with the items of TRIPOD+AI and CLAIM.")
    ] = False,
    mlflow: Mlflow = None,
) -> None:
    """Rebuild a run's report.html and tables. While the run is going, they show it as far as it has come."""
    from fedcore.local.results import report_on
    from fedcore.runs.dossier import write_dossier
    from fedcore.runs.folder import rebuild_report
    from fedcore.runs.mlflow import log_run, tracking_address

    with stoppable("Stopped."):
        if with_pictures or not dossier:
            out(str(rebuild_report(folder, with_pictures=True) if with_pictures else report_on(folder)))
        if dossier:
            out(str(write_dossier(folder)))
        if mlflow and tracking_address(mlflow):
            err(f"It is the run {log_run(folder, mlflow)} in MLflow.")
    if with_pictures:
        err("It shows real images. Share it only as you would the data.")


RepairHub = Annotated[str | None, typer.Option("--hub", metavar="URL", help="Repair at a hub's sites.")]
MovedData = Annotated[
    list[str] | None, typer.Option(metavar="[NAME=]PATH", help="Where the data, or one site's, has moved to.")
]


@app.command()
def undo(
    folder: RunFolder,
    site: Annotated[str, typer.Option(metavar="NAME", help="The site to take out.")],
    new_folder: Out,
    rounds: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Always subtract, and then train this many rounds.")
    ] = None,
    address: RepairHub = None,
    data: MovedData = None,
) -> None:
    """Unlearn one site: subtract its updates, which is approximate, or retrain without it where that could fail."""
    from fedcore.local.uploads import undo_of

    _run_at_the_same_sites(folder, *undo_of(folder, site, rounds), new_folder, address, data)


@app.command()
def repair(
    folder: RunFolder,
    shortcut: Annotated[list[str], typer.Option(metavar="ID", help="Its id in the report. More ids may follow.")],
    new_folder: Out,
    more: Annotated[list[str] | None, typer.Argument(metavar="ID", hidden=True)] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1_000_000, help="Rounds of further training.")] = REPAIR_ROUNDS,
    address: RepairHub = None,
    data: MovedData = None,
) -> None:
    """Remove the model's reliance on shortcuts, with all sites, and measure the result."""
    from fedcore.local.uploads import repair_of

    _run_at_the_same_sites(folder, *repair_of(folder, shortcut + (more or []), rounds), new_folder, address, data)


def _run_at_the_same_sites(
    folder: Path,
    experiment: "Experiment",
    upload: "Upload",
    new_folder: Path,
    address: str | None,
    data: list[str] | None,
) -> None:
    """Starts a run that changes the model in `folder`, at the sites that made it."""
    from fedcore.local.code_files import with_code_pinned
    from fedcore.local.uploads import sources_of
    from fedcore.local.workspace import Workspace

    if address and data:
        raise InputError("Give either --hub or --data: a hub's sites know where their own data is.")
    if not address and (sources := sources_of(folder)):
        launch(with_code_pinned(experiment, Path()), sources.moved(data or []), new_folder, upload)
        return
    if data or not (address := address or os.environ.get("FEDCORE_HUB")):
        raise InputError(
            f"The run in {folder} was not made here, and repair needs its sites. Name their hub with --hub."
        )
    Workspace(new_folder).identity()
    at(address, lambda client: client.submit(experiment, upload))
    err(f'The hub runs the repair as "{experiment.metadata.name}". The same command follows it again.')
    hub.until_success(experiment.metadata.name, address)
    hub.pull(experiment.metadata.name, new_folder, address)


def main() -> None:
    collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a name's letters
    try:
        app(prog_name="fedcore")
    except SystemExit as ending:
        if ending.code == 130 and not isinstance(ending.__context__, Stopped):  # typer prints nothing on Ctrl-C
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
        gc.freeze()  # so that Python does not search for reference cycles as it exits
