"""`fedcore evaluate`: a finished model's figures on other labelled data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli.common import AsJson, RunFolder, aligned, err, limit_threads, out, print_json, stoppable
from fedcore.cli.data import DATA_HELP
from fedcore.cli.models import AtSite
from fedcore.core.values import Json

TITLES = {
    "accuracy": "Accuracy",
    "macroF1": "Macro-F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "auroc": "AUROC",
    "averagePrecision": "Average precision",
    "coverage": "Coverage of the sets",
}
RATES = ["sensitivity", "specificity", "ppv", "npv"]

commands = typer.Typer()


@commands.command()
def evaluate(
    folder: RunFolder,
    data: Annotated[Path, typer.Option(metavar="PATH", help=DATA_HELP)],
    as_json: AsJson = False,
    site: AtSite = None,
) -> None:
    """Test the run's model on all of other labelled data."""
    limit_threads()
    from fedcore.data.scanning import scan
    from fedcore.local.progress import ProgressLine
    from fedcore.runs import evaluating
    from fedcore.runs.folder import read_model

    model, groupings = read_model(folder, site), evaluating.groupings_of(folder)
    with stoppable("Stopped."), ProgressLine() as line:
        manifest = scan(data, progress=lambda done, total: line.show("Reading the data", done / max(total, 1)))
        for warning in manifest.warnings:
            line.say(f"Warning: {warning}")
        test = evaluating.evaluate(
            model, manifest, groupings, line.say, lambda done, total: line.show("Testing", done / total)
        )
    if manifest.skipped:
        err(f'{len(manifest.skipped):,} were skipped. "fedcore data check" lists them.')
    if as_json:
        print_json(test)
    else:
        out("\n".join(_in_words(test)))


def _in_words(test: Json) -> Iterator[str]:
    patients = f" of {test['patients']:,} patients" * (test["patients"] < test["images"])
    about = (
        f"The positive class is {test['positive']}."
        if test["positive"]
        else "From sensitivity on, they are means over the classes."
    )
    yield f"Figures on {test['images']:,} examples{patients}, with 95% intervals. {about}"
    rows = [
        [title, _figure(test, name), test["whyNull"].get(name, "")] for name, title in TITLES.items() if name in test
    ]
    if sets := test["predictionSets"]:
        rows.append(
            [TITLES["coverage"], _figure(sets, "coverage"), f"They hold {sets['meanSize']:.2f} classes on average."]
        )
    yield from aligned(rows)
    if not test["positive"]:
        yield from _table("Class", test["byClass"], [*RATES, "auroc"])
    for column, groups in (test["byGroup"] or {}).items():
        yield from _table(column, groups, ["accuracy", *(RATES[:2] if test["positive"] else ())])


def _table(title: str, rows: Json, names: list[str]) -> list[str]:
    header = [title, "Examples", *(TITLES[name] for name in names)]
    body = [[row, f"{own['images'] or 0:,}", *(_figure(own, name) for name in names)] for row, own in rows.items()]
    return ["", *aligned([header, *body])]


def _figure(figures: Json, name: str) -> str:
    if figures[name] is None:
        return "–"
    style = ".3f" if name in ("macroF1", "auroc", "averagePrecision") else ".1%"
    ends = " to ".join(format(end, style) for end in figures["intervals"].get(name, ()))
    return format(figures[name], style) + f" ({ends})" * bool(ends) + ", worse" * (name in figures.get("worse", ()))
