"""What a finished run's model says of new inputs. The commands and the Python interface both answer from here."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import starmap, tee
from pathlib import Path

import numpy as np
from PIL import Image

from fedcore.concepts.findings import Present
from fedcore.errors import DamagedFileError, InputError
from fedcore.handing_back import HOME
from fedcore.models.classifier import Classifier
from fedcore.models.inputs import Input
from fedcore.provenance.traces import Trace
from fedcore.report.folder import read_dictionary, read_experiment, read_summary
from fedcore.report.tracing import Relay, can_trace_here, tracer_of, why_no_sites


@dataclass(frozen=True)
class Prediction:
    input: str
    label: str
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Heatmap:
    label: str  # the class that it explains
    picture: Image.Image = field(repr=False)  # over the image
    map: np.ndarray = field(repr=False)  # (side, side), from 0 to 1
    deletion_auc: float
    faithfulness: float


@dataclass(frozen=True)
class Explanation(Prediction):
    """A part is None where the run cannot give it."""

    heatmap: Heatmap | None = None
    concepts: list[Present] | None = None
    trace: Trace | None = None


def predictions(model: Classifier, inputs: Iterable[Input]) -> Iterator[Prediction]:
    from fedcore.models.predicting import predict

    return starmap(_prediction, predict(model, inputs))


def explanations(
    folder: Path,
    model: Classifier,
    inputs: Iterable[Input],
    label: str | None,
    warn: Callable[[str], object],
    *,
    with_concepts: bool,
    with_sites: bool,
    relay: Relay | None = None,
) -> Iterator[Explanation]:
    if label and model.card.reads_texts:
        raise InputError("--class chooses a heatmap, and a text has none. Leave it out.")
    tracer = tracer_of(folder, None, False, relay)[1] if relay or (with_sites and can_trace_here(folder)) else None
    if with_sites and not tracer and (note := why_no_sites(folder)):
        warn(note)
    first, second = tee(inputs)
    if model.card.reads_texts:
        found: Iterator[Explanation] = (Explanation(**vars(one)) for one in predictions(model, first))
    else:
        found = _of_images(folder, model, first, label, with_concepts, warn)
    for one, trace in zip(found, tracer(second) if tracer else (None for _ in second), strict=True):
        yield replace(one, trace=trace)


def _of_images(
    folder: Path,
    model: Classifier,
    inputs: Iterator[Input],
    label: str | None,
    with_concepts: bool,
    warn: Callable[[str], object],
) -> Iterator[Explanation]:
    from fedcore.concepts.recognising import Recogniser
    from fedcore.monitor.explaining import explain

    spec, recogniser = read_experiment(folder).spec, None
    try:
        if with_concepts and spec.concepts and not (folder / HOME).exists():
            read_summary(folder)  # an unfinished run has no dictionary yet
        recogniser = Recogniser(read_dictionary(folder), model) if with_concepts and spec.concepts else None
    except DamagedFileError:
        raise
    except InputError as error:  # the rest of the answer needs no foundation model
        warn(f"Leaving out the concepts. {error}")
    images, same = tee(inputs)
    for one, image in zip(explain(model, images, spec.monitor, label), same, strict=True):
        yield Explanation(
            **vars(_prediction(one.name, one.chances)),
            heatmap=Heatmap(one.explained, one.picture, one.saliency, one.deletion_area, one.faithfulness),
            concepts=recogniser.concepts_in(image.content, one.explained) if recogniser else None,
        )


def _prediction(name: str, chances: dict[str, float]) -> Prediction:
    return Prediction(name, max(chances, key=chances.__getitem__), chances)
