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
    from fedcore.data.scanning import Stock

GROUPS_SHOWN = 10
STARTER = Path("experiment.yaml")
Data = Annotated[Path, typer.Argument(metavar="PATH", help="Class folders, a table, an .npz file or a dataset file.")]

commands = typer.Typer()
data_app = typer.Typer(no_args_is_help=True, help="Look at data as a site would.")


@data_app.command()
def check(path: Data, as_json: AsJson = False, limit: Limit = None) -> None:
    """Show what a site would read and skip, and find copies across splits, conflicting labels and imbalance."""
    with _stock(path, limit) as stock:
        (_print_json if as_json else _print_words)(stock)


@commands.command()
def init(
    path: Data,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="It is never overwritten.")] = STARTER,
) -> None:
    """Write an Experiment that fits a dataset."""
    from fedcore.cli.init import starter

    if file.exists():
        raise InputError(f"{file} exists. Give another --out, or delete it.")
    with _stock(path, None) as stock:
        name, text = starter(path, stock)
        if skipped := stock.inventory.count("entries WHERE fault NOT NULL"):
            err(f'{skipped:,} will be skipped. "fedcore data check" lists them.')
        for warning in stock.warnings:
            err(f"Warning: {warning}")
    write_whole(file, text)
    out(str(file))
    command = shlex.join(["fedcore", "run", str(file), "--data", str(path), "--sites", "3", "--out", f"runs/{name}"])
    err(f"Run it with: {command}\nAdd --dry-run to learn how long that would take.")


@contextmanager
def _stock(path: Path, limit: int | None) -> Iterator["Stock"]:
    from fedcore.data.scanning import stock_of
    from fedcore.local.progress import ProgressLine

    with stoppable("Stopped."), ExitStack() as stack:
        with ProgressLine() as line:
            reading = stock_of(path, None, lambda done, total: line.show("Reading the data", done / total), limit)
            stock = stack.enter_context(reading)
        yield stock


def _by_split(stock: "Stock") -> dict[str, dict[str, int]]:
    from fedcore.data.manifest import SPLITS

    found = {name: dict.fromkeys(SPLITS, 0) for name in sorted([*stock.inventory.classes(), *stock.empty_classes])}
    for name, split, count in stock.inventory.ask("SELECT label, split, count(*) FROM usable GROUP BY label, split"):
        found[name][split] = count
    return found  # type: ignore[return-value]


def _print_words(stock: "Stock") -> None:
    from fedcore.data import quality

    inventory, by_split = stock.inventory, _by_split(stock)
    out(f"{'All':>8}{'Train':>9}{'Val':>8}{'Test':>8}  Class")
    for name, counts in by_split.items():
        out(f"{sum(counts.values()):8,} {counts['train']:8,}{counts['val']:8,}{counts['test']:8,}  {name}")
    for name, count in inventory.concepts().items():
        out(f"{count:8,}{'':25}  {name} (examples of a concept)")
    if patients := inventory.patients():
        out(f"They are of {patients:,} patients, each of whom is in one split.")
    for file, reason in inventory.skipped():
        out(f"Skipped {file}: {reason}.")
    for title, groups, about in [
        ("The same in several splits", quality.duplicates(inventory), "split"),
        ("The same with different labels", quality.conflicts(inventory), "label"),
    ]:
        for copies in islice(groups, GROUPS_SHOWN):
            out(f"{title}: {listing(f'{copy.file} ({getattr(copy, about)})' for copy in copies)}")
        if next(groups, None):
            out("There are more of those. --json lists them all.")
    for warning in _warnings(stock):
        out(f"Warning: {warning}")


def _print_json(stock: "Stock") -> None:
    from fedcore.data import quality

    inventory, by_split = stock.inventory, _by_split(stock)
    fields = {
        "classes": {name: sum(counts.values()) for name, counts in by_split.items()},
        "splits": by_split,
        "patients": inventory.patients() or None,
        "imbalance": quality.imbalance(inventory.classes()),
        "warnings": _warnings(stock),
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


def _warnings(stock: "Stock") -> list[str]:
    empty = [f'The folder "{name}" holds no usable images.' for name in stock.empty_classes]
    alone = ["There is only one class. Unless other sites have others, give the folder that holds the class folders."]
    return [*stock.warnings, *empty, *(alone if len(stock.inventory.classes()) == 1 else [])]
