"""`fedcore compare` and `fedcore drift`: a finished run against another, and against new data."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.common import (
    AsJson,
    Code,
    RunFolder,
    aligned,
    at,
    err,
    limit_threads,
    out,
    print_json,
    start_computing,
    stoppable,
)
from fedcore.core.errors import InputError, listing
from fedcore.core.values import Json
from fedcore.report.figures import figure_in

if TYPE_CHECKING:
    from fedcore.analyses.evaluation.paired import PairedFigures
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment

commands = typer.Typer()


@commands.command()
def compare(
    first: RunFolder,
    second: Annotated[Path, typer.Argument(metavar="RUN2")],
    as_json: AsJson = False,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Test both on this labelled dataset.")] = None,
    address: Annotated[str | None, typer.Option("--hub", metavar="URL", help="Test both at a hub's sites.")] = None,
    code: Code = None,
) -> None:
    """Show two runs side by side, and test whether their models differ on the test data that they share."""
    if data and address:
        raise InputError("Give either --hub or --data.")
    if address:  # the sites run the models, so no device of this machine is named
        limit_threads()
    else:
        start_computing()
    from fedcore.local import comparing
    from fedcore.local.progress import ProgressLine

    def ask(question: "Experiment", upload: "Upload") -> "PairedFigures":
        from fedcore.analyses.evaluation.paired import PairedFigures
        from fedcore.hub.queries import answer_to

        return at(address, lambda client: answer_to(client, question, upload, PairedFigures, line.say))

    with stoppable("Stopped."), ProgressLine() as line:
        found = comparing.compare(
            [first, second], data, ask if address else None, lambda what: line.progress_of(f"Reading {what}")
        )
    if as_json:
        print_json(found)
    else:
        out("\n".join(_comparison_in_words(found, [str(first), str(second)], is_on_other_data=bool(data))))


@commands.command()
def drift(
    folder: RunFolder,
    data: Annotated[
        Path, typer.Option(metavar="PATH", help="A folder, a table or a dataset file. It needs no labels.")
    ],
    as_json: AsJson = False,
    code: Code = None,
) -> None:
    """Test whether new data still resembles the data that the run's model was made from."""
    start_computing()
    from fedcore.local.new_data import drift_at
    from fedcore.local.progress import ProgressLine

    with stoppable("Stopped."), ProgressLine() as line:
        found = drift_at(folder, data, line)
    if as_json:
        print_json(found.as_written())
        return
    verdict = "The data has drifted" if found.drifted else "No drift was found"
    out(f"{verdict} (p {_p(found.p)}), in one example of each of {found.examples:,} patients.")
    explained = "" if found.drifted else " Chance and the differences between its sites can explain that."
    out(f"Their mean lies {found.shift:.1f} standard deviations from that of the run's patients.{explained}")
    out(f'Unfamiliar by themselves, as "fedcore predict" would flag them: {found.unfamiliar:,}.')
    if found.drifted:
        err('The run\'s test figures may not hold for it. Label a sample, and measure them with "fedcore evaluate".')


def _comparison_in_words(found: Json, names: list[str], is_on_other_data: bool) -> Iterator[str]:
    from fedcore.runs.comparison import figure_rows, setting_in_words

    runs = found["runs"]
    rows = [["", *names]] + [[path, *map(setting_in_words, values)] for path, values in found["settings"].items()]
    rows.append(["Sites", *(str(len(run["sites"])) for run in runs)])
    rows.append(["Best round", *(f"{run['bestRound']} of {run['rounds']}" if run["rounds"] else "–" for run in runs)])
    if any(run["epsilon"] for run in runs):
        rows.append(["ε", *(f"{run['epsilon']:,.2f}" if run["epsilon"] else "–" for run in runs)])
    rows.append(["Test examples", *(f"{run['test']['images']:,}" if run["test"] else "–" for run in runs)])
    yield from [*aligned(rows + figure_rows([run["test"] for run in runs])), ""]
    if not (paired := found["paired"]):
        yield f"There is no paired test. {found['whyNotPaired']}"
        return
    which = "in the data" if is_on_other_data else "that both runs tested on"
    if left_out := paired["sitesLeftOut"]:
        which += f", without {listing(left_out)}, whose figures are withheld"
    yield f"Paired, on the {paired['patients']:,} patients {which}:"
    table, verdicts = [["", "First", "Second", "Difference (95% interval)", "Adjusted p"]], []
    for key, own in paired["figures"].items():
        figure, within = figure_in(runs[0], key), " within sites" * (key == "auroc" and paired["aurocIsWithinSites"])
        low, high = (format(end, f"+{figure.style}") for end in own["interval"])
        difference = f"{own['difference']:+{figure.style}} ({low} to {high})"
        both = (format(own[side], figure.style) for side in ("first", "second"))
        table.append([figure.title + within, *both, difference, _p(own["p"]).removeprefix("= ")])
        if own["better"]:
            verdicts.append(f"{names[own['better'] == 'second']} has the better {figure.name}.")
    yield from aligned(table)
    yield " ".join(verdicts) or "No difference is beyond chance. The intervals say how large one could still be."


def _p(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"= {p:.3f}"
