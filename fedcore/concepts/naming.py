"""Names for concepts: the words of a vocabulary that the image-text model finds nearest their typical segments."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from fedcore.bus.values import Array, Value
from fedcore.concepts.centres import Centres
from fedcore.concepts.collection import collection_of
from fedcore.concepts.recipe import Recipe
from fedcore.errors import by_reason
from fedcore.federation.site import Site
from fedcore.federation.steps import Federation
from fedcore.federation.sums import Bounds
from fedcore.federation.tasks import Task, task

SHOWN = 4  # a name and its runners-up
DISCOUNT = 0.5  # of a word's mean cosine to all concepts, as some, such as "shadow", are near any cut-out
Kind = Literal["object", "context"]


def built_in_vocabulary() -> list[str]:
    lines = Path(__file__).with_name("vocabulary.txt").read_text().splitlines()
    return [word.strip() for line in lines if line and not line.startswith("#") for word in line.split(",")]


class Likeness(Value):
    cosines: Array  # (concepts, words), summed over segments
    segments: Annotated[Array, Bounds(0, 1000)]


@task
class CompareWithWords(Task[Likeness]):
    """For each concept and word, a sum of cosines over a few of its segments leaves."""

    recipe: Recipe
    centres: Centres
    words: list[str]

    def run(self, site: Site) -> Likeness:
        segments, found = collection_of(site, self.recipe), self.zero()
        typical = segments.typical(self.centres, self.recipe.spec.named)
        if len(rows := np.sort(np.concatenate([rows for rows, _ in typical]))):
            cosines = segments.image_text_vectors(rows) @ segments.text_vectors(self.words).T
            for concept, (own, _) in enumerate(typical):
                found.cosines[concept], found.segments[concept] = cosines[rows.searchsorted(own)].sum(axis=0), len(own)
        return found

    def zero(self) -> Likeness:
        concepts = len(self.centres)
        return Likeness(cosines=np.zeros((concepts, len(self.words))), segments=np.zeros(concepts, np.int64))


class Naming(Value):
    words: list[tuple[str, float]]  # with their mean cosines, the best first
    kind: Kind


async def name(fed: Federation, recipe: Recipe, centres: Centres) -> tuple[list[Naming | None], list[str]]:
    """With warnings: a site that lacks the model does not stop the run."""
    if not recipe.spec.named:
        return [None] * len(centres), []
    fed.announce("Naming concepts")
    vocabulary = list(dict.fromkeys(recipe.spec.vocabulary or built_in_vocabulary()))
    compare = CompareWithWords(recipe=recipe, centres=centres, words=vocabulary + recipe.class_prompts)
    total = await fed.sum("names", compare, wait_for="deadline")
    namings = namings_of(total, centres.classes, vocabulary)
    refused = by_reason((await fed.attendance("names")).rejected)
    return namings, [f'Gave no names for concepts ("named: 0" asks for none): {line}' for line in refused]


def namings_of(total: Likeness, classes: np.ndarray, vocabulary: list[str]) -> list[Naming | None]:
    """The classes' names follow the `vocabulary`. A concept is the object if its own is among the nearest."""
    words, of_classes = np.split(total.cosines / total.segments.clip(min=1)[:, None], [len(vocabulary)], axis=1)
    usual, namings = words.sum(axis=0) / max(1, np.count_nonzero(total.segments)), list[Naming | None]()
    for cosines, own, count in zip(words, of_classes[np.arange(len(classes)), classes], total.segments, strict=True):
        best = np.argsort(DISCOUNT * usual - cosines, kind="stable")[:SHOWN]
        kind: Kind = "object" if np.count_nonzero(cosines > own) < len(best) else "context"
        namings.append(Naming(words=[(vocabulary[n], cosines[n]) for n in best], kind=kind) if count else None)
    return namings
