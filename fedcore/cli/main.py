"""The `fedcore` command. Each command imports what it needs, so that the others, and --help, start at once."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli import concepts, hub, model, provenance, sites
from fedcore.cli.launching import Out, launch
from fedcore.cli.model import AsJson, RunFolder
from fedcore.cli.printing import err, out
from fedcore.errors import FedcoreError, InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
data_app = typer.Typer(no_args_is_help=True, help="Look at data as a site would.")
app.add_typer(model.commands)
app.add_typer(provenance.commands)
app.add_typer(hub.commands)
app.add_typer(hub.hub_app, name="hub")
app.add_typer(sites.site_app, name="site")
app.add_typer(concepts.concepts_app, name="concepts")
app.add_typer(data_app, name="data")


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
    from fedcore.demo import scenes
    from fedcore.files import cache_folder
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
    folder: Out,
    data: Annotated[Path | None, typer.Option(help="Class folders, an .npz file or a table, to deal out.")] = None,
    sites: Annotated[int | None, typer.Option(min=1, max=10_000, help="How many sites to deal --data to.")] = None,
    split: Annotated[
        str | None,
        typer.Option(help="How to deal it: iid (the default), dirichlet:0.5, quantity:0.5, feature:0.5, overlap:10."),
    ] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME=PATH", help="A site's own data. Repeat it.")] = None,
) -> None:
    """Run a federation on this machine."""
    from fedcore.data.shards import Sharding
    from fedcore.local.sources import Sources
    from fedcore.local.uploads import files_of
    from fedcore.spec.loading import load_experiment

    experiment = load_experiment(file)
    participation = experiment.spec.participation
    sites_in_file = participation.sites if "sites" in participation.model_fields_set else None
    if site and not (data or sites or split):
        sources = Sources.named(site)
    elif data and not site and (count := sites or sites_in_file):
        sources = Sources.dealt(data, count, Sharding.parse(split or "iid"))
    else:
        raise InputError("Give either --data PATH --sites N, or --site NAME=PATH for each site.")
    launch(experiment, sources, folder, files_of(experiment, file.parent, err))


@app.command()
def report(folder: RunFolder) -> None:
    """Rebuild a run's report.html."""
    from fedcore.report.folder import REPORT, rebuild_report

    rebuild_report(folder)
    out(str(folder / REPORT))


@data_app.command()
def check(path: Path, as_json: AsJson = False) -> None:
    """Show what a site would read, and what it would skip and why."""
    from fedcore.data.dataset import scan

    manifest = scan(path)
    found = Counter(example.label for example in manifest.examples)
    counts = {name: found[name] for name in sorted([*found, *manifest.empty_classes])}
    of_concepts = dict(sorted(Counter(example.label for example in manifest.concept_examples).items()))
    if as_json:
        listed = {"classes": counts, "skipped": [file._asdict() for file in manifest.skipped]}
        print(json.dumps(listed | ({"concepts": of_concepts} if of_concepts else {}), indent=1))
        return
    for name, count in counts.items():
        out(f"{count:8,}  {name}")
    for name, count in of_concepts.items():
        out(f"{count:8,}  {name} (examples of a concept)")
    for file, reason in manifest.skipped:
        out(f"Skipped {file}: {reason}.")


def main() -> None:
    try:
        app(prog_name="fedcore")
    except FedcoreError as error:
        err(str(error))
        sys.exit(error.exit_status)
    except OSError as error:  # a full disk, or a folder that may not be written
        err(f"{error.filename or 'fedcore'}: {error.strerror or error}. Put that right, and give the command again.")
        sys.exit(1)
