"""The commands that use a finished run's model."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap, tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedcore.cli.printing import err, out, shortened, sites_in_words
from fedcore.errors import InputError
from fedcore.files import replacing

if TYPE_CHECKING:
    from fedcore.concepts.recognising import Recogniser
    from fedcore.models.classifier import Card, Classifier
    from fedcore.models.inputs import Input
    from fedcore.monitor.explaining import Explanation

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The --out folder of a finished run.")]
Inputs = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Files or folders. For a text model, also texts.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AtSite = Annotated[str | None, typer.Option(metavar="NAME", help="With train.personalize: use this site's own layers.")]
Row = dict[str, Any]
CONCEPTS_SHOWN = 5

commands = typer.Typer()


@commands.command()
def predict(folder: RunFolder, inputs: Inputs, as_json: AsJson = False, site: AtSite = None) -> None:
    """Print each input's class and probabilities."""
    model = _model(folder, site)
    with answering(model.card, inputs, as_json) as (readable, rows):
        from fedcore.models import predicting

        for name, chances in predicting.predict(model, readable):
            rows.append(_prediction(name, chances))
            if not as_json:
                out(_in_words(rows[-1]))


@commands.command()
def explain(
    folder: RunFolder,
    inputs: Inputs,
    as_json: AsJson = False,
    pictures: Annotated[Path, typer.Option("--out", metavar="FOLDER", help="For the heatmaps.")] = Path("heatmaps"),
    label: Annotated[str | None, typer.Option("--class", metavar="CLASS", help="By default the predicted one.")] = None,
    site: AtSite = None,
    concepts: Annotated[bool, typer.Option(help="Segment each image, and look for the run's concepts.")] = True,
) -> None:
    """Print each input's class, its concepts and the sites that taught it, and draw where the model looked."""
    model = _model(folder, site)
    from fedcore.report.folder import contributions_file, read_experiment
    from fedcore.report.tracing import tracer_of

    spec, taken = read_experiment(folder).spec, set[str]()
    tracer = (
        tracer_of(folder, None, False)[1] if site is None and (folder / contributions_file(None)).exists() else None
    )
    if label and model.card.reads_texts:
        raise InputError("--class chooses a heatmap, and a text has none. Leave it out.")
    with answering(model.card, inputs, as_json) as (readable, rows):
        from fedcore.models import predicting
        from fedcore.monitor import explaining

        def with_heatmaps(images: Iterator["Input"]) -> Iterator[Row]:
            recogniser = _recogniser(folder, model) if concepts and spec.concepts else None
            images, same = tee(images)
            for found, image in zip(explaining.explain(model, images, spec.monitor, label), same, strict=True):
                row = _prediction(found.name, found.chances) | _heatmap(
                    found, pictures / _unused_name(found.name, taken)
                )
                if recogniser:
                    row["concepts"] = [one._asdict() for one in recogniser.concepts_in(image.content, found.explained)]
                yield row

        first, second = tee(readable)
        answers = (
            starmap(_prediction, predicting.predict(model, first)) if model.card.reads_texts else with_heatmaps(first)
        )
        for row, trace in zip(answers, tracer(second) if tracer else (None for _ in second), strict=True):
            if trace:
                sites = [{"site": one.site, "score": one.score, "share": one.share} for one in trace.sites]
                row |= {"sites": sites, "conclusive": trace.conclusive}
            rows.append(row)
            if not as_json:
                out(_in_words(row) + (f"\n{sites_in_words(trace)}" if trace else ""))


@commands.command()
def export(
    folder: RunFolder,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="MODEL.onnx, or MODEL.pt2 for torch.export.")],
    site: AtSite = None,
) -> None:
    """Write the run's model for use without fedcore."""
    model = _model(folder, site)
    from fedcore.models import exporting

    about = exporting.export(model, file)
    out(f"Model: {file}\nIts classes and input: {about}")


def limit_threads() -> None:
    from fedcore.local.cores import thread_limits, usable_cores

    os.environ.update(thread_limits(usable_cores()))


@contextmanager
def answering(card: "Card", inputs: list[str], as_json: bool) -> Iterator[tuple[Iterator["Input"], list[Row]]]:
    """The inputs that can be read, and a list for their rows. The others are named, and fail the command at its end."""
    from fedcore.models.inputs import read_inputs

    def refuse(name: str, reason: str) -> None:
        refused.append(name)
        err(f"Cannot use {name}: {reason}.")

    rows, refused = list[Row](), list[str]()
    yield read_inputs(card, inputs, refuse), rows
    if as_json:
        print(json.dumps(rows, indent=1))
    if refused:
        what = "inputs" if card.reads_texts else "files"
        raise InputError(
            f"{len(refused)} of {len(refused) + len(rows)} {what} could not be read. Replace or remove them."
        )


def _model(folder: Path, site: str | None) -> "Classifier":
    limit_threads()
    from fedcore.report.folder import read_model

    return read_model(folder, site)


def _recogniser(folder: Path, model: "Classifier") -> "Recogniser | None":
    from fedcore.concepts.dictionary import Dictionary
    from fedcore.concepts.recognising import Recogniser

    try:
        return Recogniser(Dictionary.load(folder), model)
    except InputError as error:  # the rest of the answer needs no foundation model
        err(f"Leaving out the concepts. {error}")
        return None


def _prediction(name: str, chances: dict[str, float]) -> Row:
    return {"input": name, "label": max(chances, key=chances.__getitem__), "probabilities": chances}


def _heatmap(found: "Explanation", picture: Path) -> Row:
    with replacing(picture) as draft:
        found.picture.save(draft, "PNG")
    scores = {"deletionAuc": found.deletion_area, "faithfulness": found.faithfulness}
    return {"explained": found.explained, "heatmap": str(picture), "map": found.saliency.tolist(), **scores}


def _in_words(row: Row) -> str:
    likeliest = sorted(row["probabilities"].items(), key=lambda item: -item[1])[:5]
    chances = ", ".join(f"{name} {chance:.3f}" for name, chance in likeliest)
    words = f"{shortened(row['input'])}: {row['label']}  ({chances})"
    if "heatmap" not in row:
        return words
    figures = f"deletion AUC {row['deletionAuc']:.3f}, faithfulness {row['faithfulness']:+.3f}"
    remark = figures if any(map(any, row["map"])) else "empty, as no region speaks for that class"
    lines = [words, f"  Heatmap for {row['explained']}: {row['heatmap']}  ({remark})"]
    for one in row.get("concepts", [])[:CONCEPTS_SHOWN]:
        name = f" ({one['name']})" if one["name"] else ""
        lines.append(f"  Concept {one['id']}{name}: {one['effect']:+.2f} logits, {one['area']:.0%} of the image")
    return "\n".join(lines)


def _unused_name(image: str, taken: set[str]) -> str:
    """cat/1.jpg and dog/1.jpg each get their own."""
    stem = os.fsdecode(os.fsencode(Path(image).stem)[:200])
    name, number = f"{stem}.heatmap.png", 1
    while name.casefold() in taken:
        name = f"{stem}-{(number := number + 1)}.heatmap.png"
    taken.add(name.casefold())
    return name
