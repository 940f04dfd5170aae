"""The commands that use a finished run's model, and the one that bundles pretrained models for air-gapped sites."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedcore.cli.common import (
    AsJson,
    AskTheSites,
    AtSite,
    Inputs,
    RunFolder,
    err,
    limit_threads,
    out,
    place_for_pictures,
    print_json,
    relayed,
    shortened,
    sites_in_words,
    stoppable,
)
from fedcore.core.errors import InputError
from fedcore.core.files import replacing

if TYPE_CHECKING:
    from fedcore.models.classifier import Classifier, ModelConfig
    from fedcore.models.inputs import Input
    from fedcore.runs.inference import Heatmap, Prediction

Row = dict[str, Any]
CONCEPTS_SHOWN = 5
commands = typer.Typer()
models_app = typer.Typer(no_args_is_help=True, help="Gather pretrained models for machines with no internet.")


@commands.command()
def predict(folder: RunFolder, inputs: Inputs, as_json: AsJson = False, site: AtSite = None) -> None:
    """Print each input's class and probabilities."""
    model = _model(folder, site)
    with answering(model.card, inputs, as_json) as (readable, rows):
        from fedcore.runs.inference import predictions

        for prediction in predictions(model, readable):
            rows.append(_row(prediction))
            if not as_json:
                out(_in_words(rows[-1]))


@commands.command()
def explain(
    folder: RunFolder,
    inputs: Inputs,
    as_json: AsJson = False,
    chosen: Annotated[
        Path | None, typer.Option("--out", help="A folder for heatmaps, by default heatmaps/, or an .html page.")
    ] = None,
    label: Annotated[str | None, typer.Option("--class", metavar="CLASS", help="By default the predicted one.")] = None,
    site: AtSite = None,
    concepts: Annotated[bool, typer.Option(help="Segment each image, and look for the run's concepts.")] = True,
    address: AskTheSites = None,
) -> None:
    """Print each input's class, its concepts and the sites that taught it, and draw where the model looked."""
    model = _model(folder, site)
    from fedcore.runs.inference import explanations

    pictures = place_for_pictures(chosen, "heatmaps", folder)
    taken, cases, is_a_page = set[str](), [], pictures.suffix.lower() == ".html" and not pictures.is_dir()
    relay = partial(relayed, folder, address) if address else None
    with answering(model.card, inputs, as_json) as (readable, rows):
        first, second = tee(readable)
        answers = explanations(
            folder, model, first, label, err, with_concepts=concepts, with_sites=not site, relay=relay
        )
        for found, given in zip(answers, second, strict=True):
            rows.append(row := _row(found))
            cases += [(given, found)] * is_a_page
            if found.heatmap:
                place = pictures if is_a_page else _saved(found.heatmap, pictures / _unused_name(found.input, taken))
                row |= _heatmap(found.heatmap, place)
            if found.concepts is not None:
                row["concepts"] = [one._asdict() for one in found.concepts]
            if trace := found.trace:
                sites = [{"site": one.site, "score": one.score, "share": one.share} for one in trace.sites]
                row |= {"sites": sites, "conclusive": trace.conclusive}
            if not as_json:
                out(_in_words(row) + (f"\n{sites_in_words(trace)}" if trace else ""))
        if cases:
            from fedcore.runs.case_report import write_case

            write_case(folder, cases, pictures)
            err(f"Page: {pictures}")


@commands.command()
def export(
    folder: RunFolder,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="MODEL.onnx, or MODEL.pt2 for torch.export.")],
    site: AtSite = None,
) -> None:
    """Write the run's model for use without fedcore."""
    model = _model(folder, site)
    from fedcore.runs import export as exporting

    about = exporting.export(model, file)
    out(f"Model: {file}\nIts classes and input: {about}")


@contextmanager
def answering(config: "ModelConfig", inputs: list[str], as_json: bool) -> Iterator[tuple[Iterator["Input"], list[Row]]]:
    """Yields the readable inputs and a list for their rows. Others are named, and fail the command at its end."""
    from fedcore.models.inputs import read_inputs

    def refuse(name: str, reason: str) -> None:
        refused.append(name)
        err(f"Cannot use {name}: {reason}.")

    rows, refused = list[Row](), list[str]()
    yield read_inputs(config, inputs, refuse), rows
    if as_json:
        print_json(rows)
    if refused:
        what = "inputs" if config.reads_texts else "files"
        raise InputError(
            f"{len(refused)} of {len(refused) + len(rows)} {what} could not be read. Replace or remove them."
        )


@models_app.command()
def fetch(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml")],
    folder: Annotated[Path, typer.Option("--out", metavar="FOLDER", help="It may hold other Experiments' already.")],
) -> None:
    """Copy every pretrained file that an Experiment needs into a folder, with their digests."""
    from fedcore.models import offline_bundle
    from fedcore.spec.loading import load_experiment

    spec = load_experiment(file).spec
    with stoppable("Stopped. The same command goes on."):
        digests = offline_bundle.fetch(spec, folder)
    for name, digest in digests.items():
        out(f"{digest}  {name}")
    size = sum((folder / name).stat().st_size for name in digests)
    err(f'{size / 10**6:,.0f} MB in {folder}. Name it as "models" in each site.yaml, and as FEDCORE_MODELS at the hub.')


def _model(folder: Path, site: str | None) -> "Classifier":
    limit_threads()
    from fedcore.runs.folder import read_model

    return read_model(folder, site)


def _row(found: "Prediction") -> Row:
    return {"input": found.input, "label": found.label, "probabilities": found.probabilities}


def _saved(heatmap: "Heatmap", path: Path) -> Path:
    with replacing(path) as draft:
        draft.touch(mode=0o600)
        heatmap.picture.save(draft, "PNG")
    return path


def _heatmap(found: "Heatmap", picture: Path) -> Row:
    scores = {"deletionAuc": found.deletion_auc, "faithfulness": found.faithfulness}
    return {"explained": found.label, "heatmap": str(picture), "map": found.map.tolist(), **scores}


def _in_words(row: Row) -> str:
    top = sorted(row["probabilities"].items(), key=lambda item: -item[1])[:5]
    probabilities = ", ".join(f"{name} {probability:.3f}" for name, probability in top)
    words = f"{shortened(row['input'])}: {row['label']}  ({probabilities})"
    if "heatmap" not in row:
        return words
    metrics = f"deletion AUC {row['deletionAuc']:.3f}, faithfulness {row['faithfulness']:+.3f}"
    remark = metrics if any(map(any, row["map"])) else "empty, as no region speaks for that class"
    lines = [words, f"  Heatmap for {row['explained']}: {row['heatmap']}  ({remark})"]
    for one in row.get("concepts", [])[:CONCEPTS_SHOWN]:
        name = f" ({one['name']})" if one["name"] else ""
        lines.append(f"  Concept {one['id']}{name}: {one['effect']:+.2f} logits, {one['area']:.0%} of the image")
    return "\n".join(lines)


def _unused_name(image: str, taken: set[str]) -> str:
    """A unique file name for a heatmap, so that those of cat/1.jpg and dog/1.jpg do not collide."""
    stem = os.fsdecode(os.fsencode(Path(image).stem)[:200])
    name, number = f"{stem}.heatmap.png", 1
    while name.casefold() in taken:
        name = f"{stem}-{(number := number + 1)}.heatmap.png"
    taken.add(name.casefold())
    return name
