"""Which concepts to put first, on the page and in the terminal."""

from fedcore.values import Json

SHOWN = 3
FEWEST_IMAGES = 3  # an effect measured on fewer is listed, but never put first
SMALL, DECISIVE = 0.1, 1.0  # a share of the image, and logits


def largest_effects(concepts: list[Json]) -> list[Json]:
    return by_effect(_well_measured(concepts))[:SHOWN]


def small_but_decisive(concepts: list[Json]) -> list[Json]:
    """By effect alone, a stamp would hide behind whole objects."""
    found = [c for c in _well_measured(concepts) if c["area"] < SMALL and c["effect"] >= DECISIVE]
    return sorted(found, key=lambda concept: -concept["effect"] / concept["area"])[:SHOWN]


def by_effect(concepts: list[Json]) -> list[Json]:
    return sorted(concepts, key=lambda concept: -(concept["effect"] or 0))


def images_with(concept: Json) -> int:
    return concept["images"] if concept["support"] is None else sum(concept["support"].values())


def _well_measured(concepts: list[Json]) -> list[Json]:
    return [concept for concept in concepts if concept["effect"] is not None and images_with(concept) >= FEWEST_IMAGES]
