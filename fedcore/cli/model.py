"""The commands that use a finished run's model."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedcore.cli.printing import err, out
from fedcore.errors import InputError

if TYPE_CHECKING:
    from fedcore.models.classifier import Classifier
    from fedcore.models.predicting import Photo

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The --out folder of a finished run.")]
Inputs = Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Image files, or folders of them.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AtSite = Annotated[str | None, typer.Option(metavar="NAME", help="With train.personalize: use this site's own layers.")]
Row = dict[str, Any]

commands = typer.Typer()


@commands.command()
def predict(folder: RunFolder, inputs: Inputs, as_json: AsJson = False, site: AtSite = None) -> None:
    """Print each image's class and probabilities."""
    model = _model(folder, site)
    from fedcore.models import predicting

    with _answering(inputs, as_json) as (photos, rows):
        for path, chances in predicting.predict(model, photos):
            rows.append(_prediction(path, chances))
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
) -> None:
    """Print each image's class, and draw where the model looked."""
    model = _model(folder, site)
    from fedcore.files import replacing
    from fedcore.report.folder import read_monitor_spec

    with _answering(inputs, as_json) as (photos, rows):
        from fedcore.monitor import explaining

        taken: set[str] = set()
        for found in explaining.explain(model, photos, read_monitor_spec(folder), label):
            with replacing(picture := pictures / _unused_name(found.path, taken)) as draft:
                found.picture.save(draft, "PNG")
            scores = {"deletionAuc": found.deletion_area, "faithfulness": found.faithfulness}
            heatmap = {"explained": found.explained, "heatmap": str(picture), "map": found.saliency.tolist(), **scores}
            rows.append(_prediction(found.path, found.chances) | heatmap)
            if not as_json:
                figures = f"deletion AUC {found.deletion_area:.3f}, faithfulness {found.faithfulness:+.3f}"
                remark = figures if found.saliency.any() else "empty, as no region speaks for that class"
                out(f"{_in_words(rows[-1])}\n  Heatmap for {found.explained}: {picture}  ({remark})")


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


def _model(folder: Path, site: str | None) -> "Classifier":
    from fedcore.local.cores import thread_limits, usable_cores

    os.environ.update(thread_limits(usable_cores()))
    from fedcore.report.folder import read_model

    return read_model(folder, site)


@contextmanager
def _answering(inputs: list[Path], as_json: bool) -> Iterator[tuple[Iterator["Photo"], list[Row]]]:
    """The photos, and a list for their rows. A file that cannot be read does not keep the others from an answer."""
    from fedcore.models.predicting import image_files, readable

    files, rows = image_files(inputs), list[Row]()
    yield readable(files, lambda path, why: err(f"Cannot use {path}: {why}.")), rows
    if as_json:
        print(json.dumps(rows, indent=1))
    if len(rows) < len(files):
        raise InputError(f"{len(files) - len(rows)} of {len(files)} files could not be read. Replace or remove them.")


def _prediction(path: Path, chances: dict[str, float]) -> Row:
    return {"input": str(path), "label": max(chances, key=chances.__getitem__), "probabilities": chances}


def _in_words(row: Row) -> str:
    likeliest = sorted(row["probabilities"].items(), key=lambda item: -item[1])[:5]
    return f"{row['input']}: {row['label']}  ({', '.join(f'{name} {chance:.3f}' for name, chance in likeliest)})"


def _unused_name(image: Path, taken: set[str]) -> str:
    """cat/1.jpg and dog/1.jpg each get their own."""
    stem = os.fsdecode(os.fsencode(image.stem)[:200])
    name, number = f"{stem}.heatmap.png", 1
    while name.casefold() in taken:
        name = f"{stem}-{(number := number + 1)}.heatmap.png"
    taken.add(name.casefold())
    return name
