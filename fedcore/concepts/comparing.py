"""What differs between two dictionaries."""

from typing import Literal

import numpy as np

from fedcore.concepts.dictionary import Dictionary
from fedcore.concepts.novelty import GONE
from fedcore.concepts.tcav import unit
from fedcore.errors import InputError, listing
from fedcore.values import Value

DRIFTED = 0.95  # a cosine between centroids


class Change(Value):
    status: Literal["same", "drifted", "new", "retired"]
    before: str | None = None  # its id
    after: str | None = None
    name: str | None = None
    cosine: float | None = None
    cav_cosine: float | None = None  # it means something only if both explain one model
    scores: tuple[float | None, float | None] = None, None  # TCAV, before and after


def check_comparable(one: Dictionary, other: Dictionary, names: str, advice: str) -> None:
    if differing := [setting for setting, value in one.space.items() if other.space[setting] != value]:
        raise InputError(f"{names} differ in {listing(differing)}, so their concepts cannot be compared. {advice}")


def changes(old: Dictionary, new: Dictionary) -> list[Change]:
    """Two versions of one dictionary are matched by id, and any others by their centroids."""
    cosines = unit(new.centres.centroids) @ unit(old.centres.centroids).T
    if old.mark in new.ancestors or new.mark in old.ancestors:
        partners = {row: old.ids.index(concept) for row, concept in enumerate(new.ids) if concept in old.ids}
    else:
        partners = _matched(old, new, cosines)
    has_like_cavs = (old.layer, old.cavs.shape[1]) == (new.layer, new.cavs.shape[1])
    found = []
    for row, concept in enumerate(new.ids):
        now = Change(status="new", after=concept, name=new.name_of(concept), scores=(None, new.scores.get(concept)))
        if (partner := partners.get(row)) is not None:
            has_cavs = has_like_cavs and new.cavs[row].any() and old.cavs[partner].any()
            matched = {
                "status": "drifted" if cosines[row, partner] < DRIFTED else "same",
                "before": old.ids[partner],
                "cosine": float(cosines[row, partner]),
                "cav_cosine": float(new.cavs[row] @ old.cavs[partner]) if has_cavs else None,
                "scores": (old.scores.get(old.ids[partner]), now.scores[1]),
            }
            now = now.model_copy(update=matched)
        found.append(now)
    return found + [
        Change(status="retired", before=concept, name=old.name_of(concept), scores=(old.scores.get(concept), None))
        for row, concept in enumerate(old.ids)
        if row not in partners.values()
    ]


def _matched(old: Dictionary, new: Dictionary, cosines: np.ndarray) -> dict[int, int]:
    from scipy.optimize import linear_sum_assignment

    partners = {}
    for name in new.recipe.classes:
        rows, columns = (np.array(one.of_class(name), int) for one in (new, old))
        gains = (cosines[np.ix_(rows, columns)] - GONE).clip(min=0)
        for row, column in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
            if gains[row, column]:
                partners[int(rows[row])] = int(columns[column])
    return partners
