"""Zero-shot concept naming: the vocabulary words that the image-text model finds nearest to typical segments.

Each segment is embedded twice, as either view alone misleads. Cut out, a wheel is taken for a helmet. In its bounding
box, a lawn is taken for the dog on it.
"""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.core.errors import by_reason
from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task

SHOWN = 4  # a name and its runners-up
DISCOUNT = 0.5  # times a word's mean cosine is subtracted, as words such as "shadow" are near any cut-out
Kind = Literal["object", "context"]


def built_in_vocabulary() -> list[str]:
    lines = Path(__file__).with_name("vocabulary.txt").read_text().splitlines()
    return [word.strip() for line in lines if line and not line.startswith("#") for word in line.split(",")]


class WordSimilarities(Value):
    cut_out: Array  # (concepts, words): cosines, summed over segments
    in_box: Array
    segments: Annotated[Array, Bounds(0, 10_000, are_groups=True)]


@task("CompareWithWords")
class CompareWithWords(Task[WordSimilarities]):
    """Compares typical segments with words. Two cosine sums per concept and word, and the counts, leave the site."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    centres: Centres
    words: list[str]

    def run(self, site: Site) -> WordSimilarities:
        segments, found = collection_of(site, self.recipe), self.zero()
        typical = segments.typical_groups(self.centres, self.recipe.spec.named)
        if len(rows := np.sort(np.concatenate(typical))):
            members, words = np.array([np.isin(rows, own) for own in typical]), segments.text_vectors(self.words).T
            found.cut_out[:] = members @ segments.image_text_vectors(rows) @ words
            found.in_box[:] = members @ segments.box_vectors(rows) @ words
            found.segments[:] = members.sum(axis=1)
        return found

    def zero(self) -> WordSimilarities:
        cut_out, in_box = np.zeros((2, len(self.centres), len(self.words)))
        return WordSimilarities(cut_out=cut_out, in_box=in_box, segments=np.zeros(len(self.centres), np.int64))


class Naming(Value):
    words: list[tuple[str, float]]  # with their mean cosines, the best first
    kind: Kind


async def name_concepts(fed: Federation, recipe: Recipe, centres: Centres) -> tuple[list[Naming | None], list[str]]:
    """Each concept's names, and warnings. A site that lacks the image-text model does not stop the run."""
    if not recipe.spec.named:
        return [None] * len(centres), []
    fed.announce("Naming concepts")
    vocabulary = list(dict.fromkeys(recipe.spec.vocabulary or built_in_vocabulary()))
    compare = CompareWithWords(recipe=recipe, centres=centres, words=vocabulary + recipe.class_prompts)
    total = await fed.sum("names", compare, wait_for="deadline")
    namings = namings_of(total, centres.classes, vocabulary)
    refused = by_reason((await fed.attendance("names")).rejected)
    return namings, [f'Gave no names for concepts ("named: 0" asks for none): {line}' for line in refused]


def namings_of(total: WordSimilarities, classes: np.ndarray, vocabulary: list[str]) -> list[Naming | None]:
    """Ranks the `vocabulary` for each concept. In `total`, the class names' columns follow the vocabulary's.

    A concept is the object, and not its context, if its class's name is among the words nearest to its cut-outs.
    """
    words = (total.cut_out + total.in_box)[:, : len(vocabulary)] / (2 * total.segments.clip(min=1)[:, None])
    of_words, of_classes = np.split(total.cut_out, [len(vocabulary)], axis=1)
    class_ranks = (of_words > of_classes[np.arange(len(classes)), classes][:, None]).sum(axis=1)
    mean_cosines, namings = words.sum(axis=0) / max(1, np.count_nonzero(total.segments)), list[Naming | None]()
    for cosines, class_rank, count in zip(words, class_ranks, total.segments, strict=True):
        best = np.argsort(DISCOUNT * mean_cosines - cosines, kind="stable")[:SHOWN]
        kind: Kind = "object" if class_rank < len(best) else "context"
        namings.append(Naming(words=[(vocabulary[n], cosines[n]) for n in best], kind=kind) if count else None)
    return namings
