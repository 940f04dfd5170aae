"""Zero-shot concept naming: the word that the image-text model finds nearest to typical segments, if it passes a check.

Each segment is embedded twice, as either view alone misleads. Cut out, a wheel is taken for a helmet. In its bounding
box, a lawn is taken for the dog on it. So an everyday word must be near in both views.

In medical images the model is often wrong in both views, so there a term must fit the segments' measured appearance.
"""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np

from fedcore.analyses.concepts.appearance import Appearance
from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.vocabularies import Vocabulary, everyday_words, kinds_of_images, vocabulary_for
from fedcore.core.errors import by_reason
from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task

SHOWN = 4  # words that are kept for each concept: its name and the runners-up
DISCOUNT = 0.5  # this share of a word's mean cosine is subtracted, as words such as "shadow" are near any cut-out
WORDS_PER_RANK = 64  # in each view, a name must rank in the top 1 / WORDS_PER_RANK of the vocabulary
RECOGNISED = 3  # the whole images at each site that tell the kind of images, rounded up to whole groups
Kind = Literal["object", "context"]


class ImageSimilarities(Value):
    cosines: Array  # (words,), summed over images


@task("RecogniseImages")
class RecogniseImages(Task[ImageSimilarities]):
    """Compares a few whole images with words such as "chest x-ray". A sum of cosines per word leaves the site."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    words: list[str]

    def run(self, site: Site) -> ImageSimilarities:
        segments = collection_of(site, self.recipe)
        if not (vectors := segments.whole_image_vectors(RECOGNISED)):
            return self.zero()
        return ImageSimilarities(cosines=segments.text_vectors(self.words) @ np.sum(vectors, axis=0, dtype=float))

    def zero(self) -> ImageSimilarities:
        return ImageSimilarities(cosines=np.zeros(len(self.words)))


class WordSimilarities(Value):
    cut_out: Array  # (concepts, words): cosines, summed over segments
    in_context: Array
    segments: Annotated[Array, Bounds(0, 10_000, are_groups=True)]

    @property
    def views(self) -> np.ndarray:
        """The mean cosines, as (2, concepts, words)."""
        return np.array([self.cut_out, self.in_context]) / self.segments.clip(min=1)[:, None]

    @property
    def scores(self) -> np.ndarray:
        """The `views`, less a part of each word's mean over the concepts."""
        return self.views - DISCOUNT * self.views.sum(axis=1, keepdims=True) / max(1, np.count_nonzero(self.segments))


@task("CompareWithWords")
class CompareWithWords(Task[WordSimilarities]):
    """Compares typical segments with words. Two cosine sums per concept and word, and the counts, leave the site."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    centres: Centres
    words: list[str]
    # Every part of a chest X-ray is near "lung". So for a medical segment the whole image's cosines are subtracted,
    # and the second view is the segment's region within that image, not its bounding box.
    is_medical: bool

    def run(self, site: Site) -> WordSimilarities:
        segments, found = collection_of(site, self.recipe), self.zero()
        typical = segments.typical_groups(self.centres, self.recipe.spec.named)
        if len(rows := np.sort(np.concatenate(typical))):
            members, words = np.array([np.isin(rows, own) for own in typical]), segments.text_vectors(self.words).T
            whole, in_context = segments.vectors_in_place(rows) if self.is_medical else (0, segments.box_vectors(rows))
            found.cut_out[:] = members @ (segments.image_text_vectors(rows) - whole) @ words
            found.in_context[:] = members @ (in_context - whole) @ words
            found.segments[:] = members.sum(axis=1)
        return found

    def zero(self) -> WordSimilarities:
        cut_out, in_context = np.zeros((2, len(self.centres), len(self.words)))
        return WordSimilarities(cut_out=cut_out, in_context=in_context, segments=np.zeros(len(self.centres), np.int64))


class Naming(Value):
    words: list[tuple[str, float]]  # with their mean cosines, the best first. It is empty if no word passes the check.
    kind: Kind | None  # None for medical images, whose classes the image-text model does not know

    @property
    def name(self) -> str | None:
        return self.words[0][0] if self.words else None


async def name_concepts(
    fed: Federation, recipe: Recipe, centres: Centres, appearances: list[Appearance | None]
) -> tuple[list[Naming | None], list[str]]:
    """Each concept's names, and warnings. A site that lacks the image-text model does not stop the run."""
    if not recipe.spec.named:
        return [None] * len(centres), []
    fed.announce("Naming concepts")
    medical = None
    if not recipe.spec.vocabulary:
        recognise = RecogniseImages(recipe=recipe, words=list(kinds_of_images()))
        medical = vocabulary_for((await fed.sum("kind-of-images", recognise, wait_for="deadline")).cosines)
    words = list(medical.terms if medical else dict.fromkeys(recipe.spec.vocabulary or everyday_words()))
    compared = words if medical else words + recipe.class_prompts
    compare = CompareWithWords(recipe=recipe, centres=centres, words=compared, is_medical=bool(medical))
    total = await fed.sum("names", compare, wait_for="deadline")
    namings = medical_namings(total, appearances, medical) if medical else namings_of(total, centres.classes, words)
    refused = by_reason((await fed.participation("names")).rejected)
    return namings, [f'Gave no names for concepts ("named: 0" asks for none): {line}' for line in refused]


def namings_of(total: WordSimilarities, classes: np.ndarray, vocabulary: list[str]) -> list[Naming | None]:
    """Ranks the `vocabulary` for each concept. In `total`, the class names' columns follow the vocabulary's.

    A concept is the object, and not its context, if its class's name is among the words nearest to its cut-outs.
    """
    cosines, scores = total.views.mean(axis=0), total.scores[..., : len(vocabulary)]
    of_words, of_classes = np.split(total.cut_out, [len(vocabulary)], axis=1)
    class_ranks = (of_words > of_classes[np.arange(len(classes)), classes][:, None]).sum(axis=1)
    namings = list[Naming | None]()
    for concept, views in enumerate(scores.transpose(1, 0, 2)):
        best = np.argsort(-views.mean(axis=0), kind="stable")[:SHOWN]
        is_agreed = (views > views[:, best[:1]]).sum(axis=1).max() < math.ceil(len(vocabulary) / WORDS_PER_RANK)
        words = [(vocabulary[n], cosines[concept, n]) for n in best if is_agreed]
        kind: Kind = "object" if class_ranks[concept] < len(best) else "context"
        namings.append(Naming(words=words, kind=kind) if total.segments[concept] else None)
    return namings


def medical_namings(
    total: WordSimilarities, appearances: list[Appearance | None], vocabulary: Vocabulary
) -> list[Naming | None]:
    """Ranks the terms that fit each concept."""
    cosines, scores, terms = total.views.mean(axis=0), total.scores.mean(axis=0), list(vocabulary.terms.items())
    namings = list[Naming | None]()
    for concept, (appearance, own) in enumerate(zip(appearances, scores, strict=True)):
        leads = own - np.median(own)
        fitting = [n for n in np.argsort(-own, kind="stable") if appearance and terms[n][1].fits(appearance, leads[n])]
        words = [(terms[n][0], cosines[concept, n]) for n in fitting[:SHOWN]]
        namings.append(Naming(words=words, kind=None) if total.segments[concept] else None)
    return namings
