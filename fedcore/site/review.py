"""`fedcore site review`: a site's doubtful labels, its people's decisions on them, and what taught one prediction."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from fedcore.analyses.label_errors.review import Review, picture_of
from fedcore.core.errors import InputError, suggestion
from fedcore.core.files import held, write_private
from fedcore.core.text import data_url
from fedcore.data.class_names import spelt_as
from fedcore.data.corrections import DECISION, DIGEST, LEAVE_OUT, SUGGESTED, decisions_in
from fedcore.data.dataset import MANIFEST, Dataset
from fedcore.data.manifest import Example, Progress
from fedcore.models.inputs import read_inputs
from fedcore.report.section import as_csv
from fedcore.runs.folder import read_experiment, read_model
from fedcore.site.config import SiteSettings
from fedcore.site.results import SiteResults

MAX_EXAMPLES_SHOWN = 10  # for a prediction, and against it


class Marks(NamedTuple):
    """A reviewer's decisions, by the examples' numbers in the list."""

    accepted: list[int]
    corrected: list[str]  # each NUMBER=CLASS
    kept: list[int]
    left_out: list[int]


def review_of(site: SiteSettings, kept: SiteResults) -> Review:
    if review := Review.load(site.records_folder, kept.home.run):
        return review
    asked = read_experiment(kept.folder).spec.label_errors
    why = "This site took no part in that, or has lost its list" if asked else 'It needs "labelErrors: {}"'
    raise InputError(f'The run "{kept.home.name}" has no list of labels to read again here. {why}.')


def decided_so_far(site: SiteSettings, kept: SiteResults) -> dict[str, str]:
    """The decisions on the run's dataset, by the examples' digests."""
    file = site.corrections_file(read_experiment(kept.folder).spec.dataset)
    return {digest: one.text for digest, one in decisions_in([file] if file.exists() else []).items()}


def record(site: SiteSettings, kept: SiteResults, marks: Marks) -> Path:
    """Adds the decisions to the dataset's corrections, and returns that file. Any mistake records none of them."""
    review, chosen = review_of(site, kept), dict[int, str]()
    for number, decision in _decisions(review, marks):
        if chosen.setdefault(number, decision) != decision:
            raise InputError(f"There are two decisions on {number}. Give one.")
    file = site.corrections_file(read_experiment(kept.folder).spec.dataset)
    with held(kept.folder):
        decided = decided_so_far(site, kept)
        decided |= {review.doubts[number - 1].digest: decision for number, decision in chosen.items()}
        write_private(
            file, as_csv([[DIGEST, DECISION, SUGGESTED], *([digest, text, text] for digest, text in decided.items())])
        )
    return file


def _decisions(review: Review, marks: Marks) -> Iterator[tuple[int, str]]:
    corrected = [_correction(pair, review.classes) for pair in marks.corrected]
    for number in (*marks.accepted, *marks.kept, *marks.left_out, *dict(corrected)):
        if not 1 <= number <= len(review.doubts):
            raise InputError(f"The list has {len(review.doubts):,} examples, and none has the number {number}.")
    yield from corrected
    yield from ((number, review.doubts[number - 1].suggested) for number in marks.accepted)
    yield from ((number, review.doubts[number - 1].label) for number in marks.kept)
    yield from ((number, LEAVE_OUT) for number in marks.left_out)


def _correction(pair: str, classes: list[str]) -> tuple[int, str]:
    number, _, name = pair.partition("=")
    if not (number.isdecimal() and len(number) < 10 and (spelt := spelt_as([name], classes))):
        raise InputError(f"--correct cannot be {pair!r:.80}. Write NUMBER=CLASS. {suggestion(name, classes)}")
    return int(number), spelt[name]


def write_influences(site: SiteSettings, kept: SiteResults, image: Path, page: Path, progress: Progress) -> None:
    """Writes a page of the training examples that did most for the prediction on `image`, and most against it."""
    from fedcore.analyses.provenance.influence import influences_on
    from fedcore.report.page import templates

    model, folder = read_model(kept.folder), site.run_folder(kept.home.run)
    if model.card.reads_texts or model.card.task == "regression":
        raise InputError("--influence is for a model that gives an image a class or labels.")
    if not (folder / MANIFEST).exists():
        raise InputError("This site no longer has its list of that run's files.")
    data = Dataset(folder).scaled(model.card.framing.scale)
    if kept.home.is_held_out or not (
        read_experiment(kept.folder).spec.train and data.examples("train", classes=model.card.classes)
    ):
        raise InputError(f'None of this site\'s examples trained the model of "{kept.home.name}".')
    if not image.is_file():
        raise InputError(f"{image} is not a file. Give --influence one image.")
    pixels = np.asarray(next(read_inputs(model.card, [str(image)], _refuse)).content)
    found = influences_on(pixels, model, data, progress)

    def strongest(sign: int) -> list[tuple[Example, float, str]]:
        rows = [row for row in np.argsort(-sign * found.scores)[:MAX_EXAMPLES_SHOWN] if sign * found.scores[row] > 0]
        return [(found.examples[row], found.scores[row], _url(data.image(found.examples[row]))) for row in rows]

    sides = {"Most for": strongest(1), "Most against": strongest(-1)}
    template = templates().get_template("analyses/provenance/influence.html.jinja")
    write_private(
        page, template.render(site=site.name, name=image.name, picture=_url(pixels), found=found, sides=sides)
    )


def _url(pixels: np.ndarray) -> str:
    return data_url("image/jpeg", picture_of(pixels))


def _refuse(name: str, reason: str) -> NoReturn:
    raise InputError(f"Cannot use {name}: {reason}.")
