"""The commands that use a finished run's model, and the one that bundles pretrained models for air-gapped sites."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fedcore.cli.answers import Row, heatmap_fields, in_words, row_of, sites_in_words, trace_in_words
from fedcore.cli.common import (
    AsJson,
    Code,
    RunFolder,
    at,
    err,
    limit_threads,
    out,
    place_for_pictures,
    print_json,
    start_computing,
    stoppable,
)
from fedcore.core.errors import FedcoreError, InputError, by_reason
from fedcore.core.files import replacing

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

    from fedcore.models.classifier import Classifier, ModelConfig
    from fedcore.models.contributions import Query
    from fedcore.models.inputs import Input

Inputs = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Files or folders. For a text model, also texts.")
]
AtSite = Annotated[str | None, typer.Option(metavar="NAME", help="With train.personalize: use this site's own layers.")]
Frames = Annotated[Literal["first", "middle"] | None, typer.Option(help="The frame to read of a volume or a film.")]
Label = Annotated[str | None, typer.Option("--class", metavar="CLASS", help="By default the predicted one.")]
AskTheSites = Annotated[  # FEDCORE_HUB is not its default, as it sends the hub data about the input
    str | None,
    typer.Option("--hub", metavar="URL", help="Under secure aggregation: send the sites each input's gradient."),
]

commands = typer.Typer()
models_app = typer.Typer(no_args_is_help=True, help="Gather pretrained models for machines with no internet.")


@commands.command()
def predict(
    folder: RunFolder,
    inputs: Inputs,
    as_json: AsJson = False,
    site: AtSite = None,
    frames: Frames = None,
    chosen: Annotated[
        Path | None, typer.Option("--out", help="A folder for a segmenter's masks, by default predicted/.")
    ] = None,
    code: Code = None,
) -> None:
    """Print each input's class or labels with their probabilities, or its value, or write its mask."""
    model, taken = _model(folder, site), set[str]()
    if chosen and not model.card.segments:
        raise InputError("--out is for masks, and this model predicts none. Leave it out.")
    masks = place_for_pictures(chosen, "predicted", folder) if model.card.segments else Path()
    with _reading(model.card, inputs, as_json, frames) as (readable, rows):
        from fedcore.runs.inference import screened_predictions
        from fedcore.runs.mask_files import write_mask

        first, second = tee(readable) if model.card.segments else (readable, iter(()))
        for found in screened_predictions(folder, model, first):
            rows.append(row := row_of(found, model.card))
            if found.mask is not None:
                stem = masks / _unused_name(found.input, "mask", taken)
                row["mask"] = str(write_mask(found.mask, next(second).content, len(model.card.classes), stem))
            if not as_json:
                out(in_words(row))


@commands.command()
def explain(
    folder: RunFolder,
    inputs: Inputs,
    as_json: AsJson = False,
    chosen: Annotated[
        Path | None, typer.Option("--out", help="A folder for heatmaps, by default heatmaps/, or an .html page.")
    ] = None,
    label: Label = None,
    site: AtSite = None,
    concepts: Annotated[bool, typer.Option(help="Segment each image, and look for the run's concepts.")] = True,
    address: AskTheSites = None,
    frames: Frames = None,
    code: Code = None,
) -> None:
    """Print each input's class, its concepts and the sites that taught it, and draw where the model looked."""
    model = _model(folder, site)
    from fedcore.runs.inference import explanations

    pictures = place_for_pictures(chosen, "heatmaps", folder)
    taken, cases, is_a_page = set[str](), [], pictures.suffix.lower() == ".html" and not pictures.is_dir()
    relay = partial(_scores_from_sites, folder, address) if address else None
    with _reading(model.card, inputs, as_json, frames) as (readable, rows):
        first, second = tee(readable)
        results = explanations(folder, model, first, label, err, concepts=concepts, sites=not site, relay=relay)
        for found, given in zip(results, second, strict=True):
            rows.append(row := row_of(found, model.card))
            if is_a_page:
                cases.append((given, found))
            if picture := found.heatmap.picture if found.heatmap else found.overlay:
                name = _unused_name(found.input, "heatmap" if found.heatmap else "overlay", taken)
                place = pictures if is_a_page else _saved(picture, pictures / f"{name}.png")
                row |= heatmap_fields(found.heatmap, place) if found.heatmap else {"overlay": str(place)}
            if found.concepts is not None:
                row["concepts"] = [one._asdict() for one in found.concepts]
            if trace := found.trace:
                sites = [{"site": one.site, "score": one.score, "share": one.share} for one in trace.sites]
                row |= {"sites": sites, "conclusive": trace.conclusive}
            if not as_json:
                out(in_words(row) + (f"\n{sites_in_words(trace)}" if trace else ""))
        if cases:
            from fedcore.runs.case_report import write_case

            write_case(folder, cases, pictures)
            err(f"Page: {pictures}")


@commands.command("export")
def export_model(
    folder: RunFolder,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="MODEL.onnx, or MODEL.pt2 for torch.export.")],
    site: AtSite = None,
    code: Code = None,
) -> None:
    """Write the run's model for use without fedcore."""
    limit_threads()  # it names no device, as a model is always exported on the CPU
    from fedcore.runs.export import export
    from fedcore.runs.folder import read_model

    model = read_model(folder, site)
    about = export(model, file)
    out(f"Model: {file}\nIts classes and input: {about}")
    if model.card.rule.threshold is not None:
        err(f"The model has an operating point. Apply the threshold in {about} to its outputs, and not the argmax.")
    if model.card.rule.thresholds:
        err(f"The model has an operating point. Apply each label's threshold in {about} to its probability.")


@commands.command()
def trace(
    folder: RunFolder,
    inputs: Inputs,
    number: Annotated[int | None, typer.Option("--round", metavar="R", help="Use TraceFL on this kept round.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Break each site's score down by layer.")] = False,
    as_json: AsJson = False,
    address: AskTheSites = None,
    frames: Frames = None,
    label: Label = None,
    code: Code = None,
) -> None:
    """Rank the sites by how much they taught the model each prediction."""
    start_computing()
    from fedcore.runs.tracers import tracer_of

    relay = partial(_scores_from_sites, folder, address) if address else None
    config, tracer = tracer_of(folder, number, layers, relay, label)
    with _reading(config, inputs, as_json, frames) as (readable, rows):
        for found in tracer(readable):
            rows.append(asdict(found, dict_factory=lambda fields: {k: v for k, v in fields if v is not None}))
            if not as_json:
                out(trace_in_words(found))


@models_app.command()
def fetch(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml")],
    folder: Annotated[Path, typer.Option("--out", metavar="FOLDER", help="Several Experiments can share one.")],
) -> None:
    """Copy every pretrained file that an Experiment needs into a folder, with their digests."""
    from fedcore.models import offline_bundle
    from fedcore.spec.sweep import load_variants

    specs, digests = [one.experiment.spec for one in load_variants(file)], dict[str, str]()
    with stoppable("Stopped. The same command goes on."):
        for spec in specs:
            digests |= offline_bundle.fetch(spec, folder)
    for name, digest in digests.items():
        out(f"{digest}  {name}")
    size = sum((folder / name).stat().st_size for name in digests)
    err(f'{size / 10**6:,.0f} MB in {folder}. Name it as "models" in each site.yaml, and as FEDCORE_MODELS at the hub.')


@contextmanager
def _reading(
    config: "ModelConfig", inputs: list[str], as_json: bool, frames: Frames
) -> Iterator[tuple[Iterator["Input"], list[Row]]]:
    """Yields the readable inputs, and a list for their rows of JSON.

    An input that cannot be read is named on stderr. It fails the command once the others have been handled.
    """
    from fedcore.models.inputs import read_inputs

    def refuse(name: str, reason: str) -> None:
        refused.append(name)
        err(f"Cannot use {name}: {reason}.")

    rows, refused = list[Row](), list[str]()
    yield read_inputs(config, inputs, refuse, frames), rows
    if as_json:
        print_json(rows)
    if refused:
        total, what = len(refused) + len(rows), "inputs" if config.reads_texts else "files"
        raise InputError(f"{len(refused)} of {total} {what} could not be read. Replace or remove them.")


def _scores_from_sites(folder: Path, address: str, query: "Query") -> dict[str, "np.ndarray"]:
    from fedcore.hub.queries import ask_the_sites
    from fedcore.runs.folder import read_experiment

    with stoppable("Stopped."):
        answers = at(address, lambda client: ask_the_sites(client, read_experiment(folder), query, err))
    if not answers.scores:
        raise FedcoreError("\n".join(["No site answered.", *by_reason(answers.reasons)]))
    for line in by_reason(answers.reasons):
        err(f"Left out: {line}")
    return answers.scores


def _model(folder: Path, site: str | None) -> "Classifier":
    start_computing()
    from fedcore.runs.folder import read_model

    return read_model(folder, site)


def _saved(picture: "Image", path: Path) -> Path:
    with replacing(path) as draft:
        draft.touch(mode=0o600)
        picture.save(draft, "PNG")
    return path


def _unused_name(image: str, kind: str, taken: set[str]) -> str:
    """A file's name without its suffix. It is unique, so that those for cat/1.jpg and dog/1.jpg do not collide."""
    stem = os.fsdecode(os.fsencode(Path(image.removesuffix(".gz")).stem)[:200])
    name, number = f"{stem}.{kind}", 1
    while name.casefold() in taken:
        name = f"{stem}-{(number := number + 1)}.{kind}"
    taken.add(name.casefold())
    return name
