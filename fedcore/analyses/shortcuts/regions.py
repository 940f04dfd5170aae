"""Candidates for a shortcut that lie in a part of the image: the hub's side of finding and ranking them."""

import numpy as np

from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.patches import Sampling, classes_in_turn
from fedcore.analyses.shortcuts.candidate import Candidate
from fedcore.analyses.shortcuts.discovery import Pattern, discover
from fedcore.analyses.shortcuts.presence import MeasurePresence, Presence
from fedcore.data.regions import Region
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Spec

MAX_LISTED = 24  # the rank beyond which a pattern of one class is dropped


async def region_candidates(
    fed: Federation, model: Classifier, findings: Findings | None, spec: Spec
) -> list[Candidate]:
    """The most suspect come first. There are none if no site has enough patients of a class and of the others."""
    assert spec.shortcuts
    sampling, limit = Sampling.of(spec), spec.shortcuts.max_candidates
    centre, patterns = await discover(fed, model.card, sampling, findings, spec.seed)
    if not patterns:
        return []
    fed.announce("Measuring where the patterns are")
    vectors = np.stack([pattern.vector for pattern in patterns])
    measure = MeasurePresence(card=model.card, sampling=sampling, model=model, centre=centre, vectors=vectors)
    presence = await fed.sum("presence", measure)
    found = [
        _judged(row, pattern, presence, centre, model.card.classes)
        for row, pattern in enumerate(patterns)
        if presence.links.sites.any() and presence.places.images[row]
    ]
    ranked = [one for _, one in sorted(found, key=lambda pair: pair[0], reverse=True)]
    # Or the many parts of one plain class would use up all the tests.
    shared = classes_in_turn((one for one in ranked if not one.is_local), lambda one: one.cue.label)
    ranked = [one for one in ranked if one.is_local] + shared
    # All common patterns stay, as a person may know any of them for an artefact.
    return [one for place, one in enumerate(ranked) if one.is_common or place < max(limit, MAX_LISTED)]


def _judged(
    row: int, pattern: Pattern, presence: Presence, centre: np.ndarray, classes: list[str]
) -> tuple[tuple[bool, bool, float], Candidate]:
    """A pattern's rank, and the candidate. What only some sites have comes first, then what only one can have."""
    links = presence.links
    label = int(links.auroc[row].argmax()) if pattern.label is None else pattern.label
    is_mark, signs = bool(links.having[row, label]), list(presence.signs(row, label))
    is_local = "site" in signs or (is_mark and bool(links.sites[label] == 1 < presence.sites))
    link, reliance = links.auroc[row, label], presence.covariation.correlation[row, label]
    candidate = Candidate(
        cue=Region(
            label=classes[label], vector=pattern.vector, centre=centre, is_mark=is_mark, spares_masks="mask" in signs
        ),
        signs=signs,
        concept=pattern.concept,
        is_local=is_local,
        is_common=pattern.label is None,
        link=link,
        share=presence.places.images[row] / presence.images,
    )
    suspicion = max(0, link - 0.5) * max(0, reliance) * (1 + bool(signs))
    return ("site" in signs, is_local, suspicion), candidate
