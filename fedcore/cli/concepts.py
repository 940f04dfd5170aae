"""The commands for a finished run's concepts."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli.common import AsJson, RunFolder, err, out, place_for_pictures, print_json

concepts_app = typer.Typer(no_args_is_help=True, help="Compare, rename and check a run's concepts.")


@concepts_app.command()
def diff(
    before: Annotated[Path, typer.Argument(help="A run's folder, or its dictionary.safetensors.")],
    after: Annotated[Path, typer.Argument(help="The same, for the later run.")],
    as_json: AsJson = False,
) -> None:
    """Match two dictionaries' concepts, and list those that are new, have drifted or are retired."""
    from fedcore.analyses.concepts.changes import changes, check_comparable
    from fedcore.analyses.concepts.section import of_change
    from fedcore.runs.folder import read_dictionary

    old, new = read_dictionary(before), read_dictionary(after)
    check_comparable(old, new, f"{before} and {after}", "Run one again with the other's settings.")
    found = changes(old, new)
    if as_json:
        print_json(list(map(of_change, found)))
        return
    for change in found:
        if change.status != "same" or change.before != change.after:
            ids = " -> ".join(dict.fromkeys(filter(None, (change.before, change.after))))
            figures = [] if change.cosine is None else [f"cosine {change.cosine:.3f}"]
            scores = " -> ".join(f"{score:.2f}" for score in change.scores if score is not None)
            remarks = ", ".join(filter(None, [change.name, *figures, scores and f"TCAV {scores}"]))
            out(f"{change.status:8} {ids}" + (f"  ({remarks})" if remarks else ""))
    counts = Counter(change.status for change in found)
    out(f"{counts['same']} the same, {counts['drifted']} drifted, {counts['new']} new, {counts['retired']} retired.")


@concepts_app.command("rename")
def rename_concept(
    folder: RunFolder,
    concept: Annotated[str, typer.Argument(metavar="ID", help="Such as church/3.")],
    name: Annotated[str, typer.Argument(help='"" goes back to the name from the vocabulary.')],
) -> None:
    """Give a concept your own name. Later versions of the dictionary keep it."""
    from fedcore.core.files import held
    from fedcore.runs.folder import read_summary, rename

    read_summary(folder)
    with held(folder):
        out(f"{concept}: {rename(folder, concept, name) or 'no name'}")


@concepts_app.command()
def sheet(
    folder: RunFolder,
    given: Annotated[Path | None, typer.Option("--out", metavar="FILE.html", help="By default sheet.html.")] = None,
) -> None:
    """Write a sheet on which people tell each concept's pictures from a random mix."""
    from fedcore.runs.folder import read_summary
    from fedcore.runs.human_study import write_sheet

    page = place_for_pictures(given, "sheet.html", folder)
    out(f"Sheet: {page}\nForm:  {write_sheet(read_summary(folder), folder, page)}")
    err(f'Give each person both, and the filled forms to "fedcore concepts score {folder}". It shows real images.')


@concepts_app.command()
def score(
    folder: RunFolder, forms: Annotated[list[Path], typer.Argument(metavar="FORM.csv...")], as_json: AsJson = False
) -> None:
    """Score people's answers to the sheet."""
    from fedcore.runs.folder import read_summary
    from fedcore.runs.human_study import score_forms

    marks = score_forms(read_summary(folder), forms)
    if as_json:
        print_json(marks)
        return
    low, high = marks["interval"]
    out(f"{marks['right']} of {marks['answers']} answers are right: {marks['share']:.0%} ({low:.0%} to {high:.0%}).")
    out(f"Guessing gives 50%, and this many or more with p = {marks['p']:.2g}.")
    for concept, own in marks["concepts"].items():
        if 2 * own["right"] <= own["answers"]:
            out(f"  {concept} was told from the mix in only {own['right']} of {own['answers']}")
