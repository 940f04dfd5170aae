"""`fedcore evaluate`: a finished model's figures on other labelled data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli.common import AsJson, Code, RunFolder, aligned, err, out, print_json, start_computing, stoppable
from fedcore.cli.data import DATA_HELP
from fedcore.cli.models import AtSite
from fedcore.core.values import Json
from fedcore.report.figures import FIGURES, figure_in, task_of

RATES = ["sensitivity", "specificity", "ppv", "npv"]

commands = typer.Typer()


@commands.command()
def evaluate(
    folder: RunFolder,
    data: Annotated[Path, typer.Option(metavar="PATH", help=DATA_HELP)],
    as_json: AsJson = False,
    site: AtSite = None,
    code: Code = None,
) -> None:
    """Test the run's model on every example of another labelled dataset."""
    start_computing()
    from fedcore.data.scanning import scan, spec_of
    from fedcore.local.progress import ProgressLine
    from fedcore.runs import evaluating
    from fedcore.runs.folder import read_model

    model, groupings = read_model(folder, site), evaluating.groupings_of(folder)
    spec_of(data).allow_its_code()
    with stoppable("Stopped."), ProgressLine() as line:
        manifest = scan(data, progress=line.progress_of("Reading the data"), task=model.card.task)
        for warning in manifest.warnings:
            line.say(f"Warning: {warning}")
        test = evaluating.evaluate(model, manifest, groupings, line.say, line.progress_of("Testing"))
    if manifest.skipped:
        err(f'{len(manifest.skipped):,} were skipped. "fedcore data check" lists them.')
    if as_json:
        print_json(test)
    else:
        out("\n".join(_in_words(test)))


def _in_words(test: Json) -> Iterator[str]:
    patients = f" of {test['patients']:,} patients" * (test["patients"] < test["images"])
    about = f" The positive class is {test['positive']}." if test.get("positive") else ""
    if "byClass" in test and not about:
        about = " From sensitivity to average precision, they are means over the classes."
    if "byStructure" in test:
        about = f" Each patient counts once, and distances are in {test['distanceUnit']}."
    yield f"Figures on {test['images']:,} examples{patients}, with 95% intervals.{about}"
    shown = [figure_in(test, key) for key in FIGURES if key in test and key not in ("weightedF1", "loss")]
    rows = [[figure.title, figure.with_interval(test), test["whyNull"].get(figure.key, "")] for figure in shown]
    if sets := test["predictionSets"]:
        size = (
            f"are {sets['width']:,.4g} wide" if "width" in sets else f"hold {sets['meanSize']:.2f} classes on average"
        )
        rows.append(["Coverage of the sets", FIGURES["coverage"].with_interval(sets), f"They {size}."])
    yield from aligned(rows)
    if "byClass" in test and not test["positive"]:
        yield from _table(
            test, "Label" if task_of(test) == "multilabel" else "Class", test["byClass"], [*RATES, "auroc"]
        )
    if len(test.get("byStructure", ())) > 1:
        yield from _table(test, "Structure", test["byStructure"], ["dice", "hd95", "assd"])
    for column, groups in (test["byGroup"] or {}).items():
        yield from _table(test, column, groups, ["accuracy", *RATES[:2], "mae", "bias", "dice"])


def _table(test: Json, title: str, rows: Json, keys: list[str]) -> list[str]:
    figures = [figure_in(test, key) for key in keys if all(key in own for own in rows.values())]
    body = [
        [
            name,
            f"{own['images'] or 0:,}",
            *(one.with_interval(own) + ", worse" * (one.key in own.get("worse", ())) for one in figures),
        ]
        for name, own in rows.items()
    ]
    return ["", *aligned([[title, "Examples", *(one.title for one in figures)], *body])]
