"""The commands that look at a dataset before any run."""

import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedcore.cli.common import AsJson, Limit, err, out, stoppable
from fedcore.core.errors import InputError, listing
from fedcore.core.files import write_whole

if TYPE_CHECKING:
    from fedcore.data.scanning import Scan

GROUPS_SHOWN = 10
STARTER = Path("experiment.yaml")
DATA_HELP = "Class folders, a table, an .npz file, a dataset file or FILE.py:NAME."
Data = Annotated[Path, typer.Argument(metavar="PATH", help=DATA_HELP)]

commands = typer.Typer()
data_app = typer.Typer(no_args_is_help=True, help="Look at data as a site would.")


@data_app.command()
def check(path: Data, as_json: AsJson = False, limit: Limit = None) -> None:
    """Show what a site would read and skip, and find copies across splits, conflicting labels and imbalance."""
    with _scanned(path, limit) as scanned:
        (_print_json if as_json else _print_words)(scanned)


@commands.command()
def init(
    path: Annotated[Path | None, typer.Argument(metavar="PATH", help=DATA_HELP)] = None,
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="A site and its own data, in place of PATH.")
    ] = None,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="It is never overwritten.")] = STARTER,
) -> None:
    """Write an Experiment that fits a dataset, or the data of all the sites."""
    from fedcore.cli.init import starter
    from fedcore.local.sources import paths_by_site

    if bool(path) == bool(site):
        raise InputError("Give either PATH, or --site NAME=PATH for each site.")
    if file.exists():
        raise InputError(f"{file} exists. Give another --out, or delete it.")
    paths = {"": path} if path else paths_by_site(site or [])
    with ExitStack() as stack:
        scans = {name: stack.enter_context(_scanned(own, None)) for name, own in paths.items()}
        name, text = starter(list(paths.values()), list(scans.values()))
        for site_name, scanned in scans.items():
            at, about = (f" at {site_name}", f" about {site_name}") if site_name else ("", "")
            for line in _how_it_was_read(scanned):
                err(f"{site_name}: {line}" if site_name else line)
            if skipped := scanned.inventory.count("entries WHERE fault NOT NULL"):
                err(f'{skipped:,} will be skipped{at}. "fedcore data check" lists them.')
            for warning in scanned.warnings:
                err(f"Warning{about}: {warning}")
        data = ["--data", str(path), *["--sites", "3"] * (not scanned.inventory.sites())] if path else []
    write_whole(file, text)
    out(str(file))
    data += [word for pair in site or [] for word in ("--site", pair)]
    command = shlex.join(["fedcore", "run", str(file), *data, "--out", f"runs/{name}"])
    err(f"Run it with: {command}\nAdd --dry-run to learn how long that would take.")


@contextmanager
def _scanned(path: Path, limit: int | None) -> Iterator["Scan"]:
    from fedcore.data.scanning import open_scan, spec_of
    from fedcore.local.progress import ProgressLine

    spec_of(path).allow_its_code()
    with stoppable("Stopped."), ExitStack() as stack:
        with ProgressLine() as line:
            reading = open_scan(path, None, line.progress_of("Reading the data"), limit)
            scanned = stack.enter_context(reading)
        yield scanned


def _by_split(scanned: "Scan") -> dict[str, dict[str, int]]:
    from fedcore.data.manifest import SPLITS

    found = {name: dict.fromkeys(SPLITS, 0) for name in sorted([*scanned.inventory.classes(), *scanned.empty_classes])}
    for name, split, count in scanned.inventory.ask("SELECT class, split, count(*) FROM members GROUP BY class, split"):
        found[name][split] = count
    return found  # type: ignore[return-value]


def _how_it_was_read(scanned: "Scan") -> Iterator[str]:
    yield from scanned.notes
    inventory = scanned.inventory
    if inventory.task == "regression":
        low, high, mean = next(inventory.ask("SELECT min(value), max(value), avg(value) FROM usable"))
        yield f"The values go from {low:,.6g} to {high:,.6g}, and their mean is {mean:,.4g}."
    if (modality := inventory.modality()) != "images":
        yield f"The examples are {modality}."
    if inventory.task == "segmentation":
        yield "Each class is a value in the masks, and counts the examples that have it."
    if sites := inventory.sites():
        yield f"The sites are {listing((f'{name} ({count:,})' for name, count in sites.items()), at_most=10)}."
    if patients := inventory.patients():
        named = inventory.count("usable WHERE patient NOT NULL")
        yield f"{named:,} examples are of {patients:,} patients, each of whom is in one split."
    if copies := inventory.count("usable") - inventory.count("(SELECT DISTINCT family FROM usable)"):
        yield f"Copies and near-copies of other examples: {copies:,}. Each is in the same split as its original."
    if masks := inventory.count("usable WHERE mask NOT NULL"):
        yield f"Examples with a mask: {masks:,}."


def _print_words(scanned: "Scan") -> None:
    from fedcore.data import quality
    from fedcore.data.manifest import grouped

    inventory, by_split = scanned.inventory, _by_split(scanned)
    out(f"{'All':>8}{'Train':>9}{'Val':>8}{'Test':>8}  Class")
    for name, counts in by_split.items():
        out(f"{sum(counts.values()):8,} {counts['train']:8,}{counts['val']:8,}{counts['test']:8,}  {name}")
    for name, count in inventory.concepts().items():
        out(f"{count:8,}{'':25}  {name} (examples of a concept)")
    for line in _how_it_was_read(scanned):
        out(line)
    for line in grouped(inventory.skipped()):
        out(f"Skipped {line}")
    for title, groups, about in [
        ("The same in several splits", quality.duplicates(inventory), "split"),
        ("The same with different labels", quality.conflicts(inventory), "label"),
    ]:
        for copies in islice(groups, GROUPS_SHOWN):
            out(f"{title}: {listing(f'{copy.file} ({getattr(copy, about)})' for copy in copies)}")
        if next(groups, None):
            out("There are more of those. --json lists them all.")
    for warning in _warnings(scanned):
        out(f"Warning: {warning}")


def _print_json(scanned: "Scan") -> None:
    from fedcore.data import quality

    inventory, by_split = scanned.inventory, _by_split(scanned)
    fields = {
        "classes": {name: sum(counts.values()) for name, counts in by_split.items()},
        "splits": by_split,
        "task": inventory.task,
        "patients": inventory.patients() or None,
        "sites": inventory.sites() or None,
        "read": list(_how_it_was_read(scanned)),
        "imbalance": quality.imbalance(inventory.classes()),
        "warnings": _warnings(scanned),
        **({"concepts": concepts} if (concepts := inventory.concepts()) else {}),
    }
    print(json.dumps(fields, indent=1).removesuffix("\n}"), end="")
    _print_list("skipped", (file._asdict() for file in inventory.skipped()))
    _print_list("duplicates", ([copy._asdict() for copy in copies] for copies in quality.duplicates(inventory)))
    _print_list("conflicts", ([copy._asdict() for copy in copies] for copies in quality.conflicts(inventory)))
    print("\n}")


def _print_list(name: str, items: Iterable[Any]) -> None:
    """Prints a JSON list item by item, as there may be one for every file."""
    print(f',\n "{name}": [', end="")
    for number, item in enumerate(items):
        print(f"{',' * bool(number)}\n  {json.dumps(item)}", end="")
    print("]", end="")


def _warnings(scanned: "Scan") -> list[str]:
    lacks = (
        'No example has the label "{}".'
        if scanned.inventory.task in ("multilabel", "segmentation")
        else 'The folder "{}" holds no usable images.'
    )
    empty = [lacks.format(name) for name in scanned.empty_classes]
    alone = ["There is only one class. Unless other sites have others, give the folder that holds the class folders."]
    return [
        *scanned.warnings,
        *empty,
        *(alone if len(scanned.inventory.classes()) == 1 and scanned.inventory.task == "multiclass" else []),
    ]
