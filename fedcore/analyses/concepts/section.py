"""The concepts' part of summary.json.

Which concepts to put first, on the page and in the terminal.
"""

from fedcore.analyses.concepts.changes import Change
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.findings import Concept, Findings
from fedcore.analyses.concepts.tcav.cav import FALSE_DISCOVERIES
from fedcore.analyses.concepts.tcav.workflow import Tcav
from fedcore.analyses.evaluation.intervals import wilson
from fedcore.analyses.provenance import section as provenance
from fedcore.analyses.provenance.rankings import Ranking
from fedcore.core.values import Json
from fedcore.runs.layout import GALLERIES, PRIVATE

SHOWN = 3
MIN_IMAGES = 3  # an effect measured on fewer is listed, but never put first
SMALL, DECISIVE = 0.1, 1.0  # a share of the image, and logits


def picture_file(concept: int, rank: int) -> str:
    """By number, as a class's name is its owner's text and need not make a safe path."""
    return f"{PRIVATE}/{GALLERIES}/{concept}-{rank}.jpg"


def of_concepts(findings: Findings, taught: dict[str, Ranking]) -> list[Json]:
    return [
        _concept(number, concept, findings.dictionary.name_of(concept.id), taught.get(concept.id))
        for number, concept in enumerate(findings.concepts)
    ]


def of_dictionary(findings: Findings) -> Json:
    dictionary, found, atlas = findings.dictionary, findings.completeness, findings.atlas
    classes = {}
    for name, curves in findings.curves.items():
        rows, label = dictionary.of_class(name), dictionary.recipe.classes.index(name)
        places = {dictionary.ids[row]: atlas.places[row].tolist() for row in rows} if atlas else {}
        classes[name] = {
            "concepts": curves.chosen,
            "scatter": curves.scatter,
            "silhouettes": [{"concepts": k, "mean": mean} for k, mean in curves.silhouettes],
            "map": atlas and {"counts": atlas.counts[label].tolist(), "places": places},
        }
    return {
        "version": dictionary.version,
        "changes": findings.changes and list(map(of_change, findings.changes)),
        "completeness": found
        and {
            "images": found.images,
            "accuracy": found.by_concepts / found.images,
            "interval": _wilson(found.by_concepts / found.images, found.images),
            "modelAccuracy": found.by_model / found.images,
            "chance": found.by_chance / found.images,
            "agreement": found.agreed / found.images,
            "score": found.score,
        },
        "classes": classes,
    }


def of_change(change: Change) -> Json:
    about = change.model_dump(exclude={"cav_cosine", "scores"})
    return about | {"cavCosine": change.cav_cosine, "tcavBefore": change.scores[0], "tcavAfter": change.scores[1]}


def with_names_from(dictionary: Dictionary, summary: Json) -> Json:
    """The summary, with each concept named as the dictionary names it."""

    def named(rows: list[Json], key: str) -> list[Json]:
        return [row | {"name": dictionary.name_of(row[key])} if row[key] in dictionary.ids else row for row in rows]

    about = summary["dictionary"] | {
        "changes": (changes := summary["dictionary"]["changes"]) and named(changes, "after")
    }
    return summary | {"concepts": named(summary["concepts"], "id"), "dictionary": about}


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


def _concept(number: int, concept: Concept, name: str | None, taught: Ranking | None) -> Json:
    naming = concept.naming
    return {
        "id": concept.id,
        "class": concept.label,
        "name": name if concept.source == "found" else concept.id.rpartition("/")[2],
        "namedAt": concept.named_at,
        "words": [{"word": word, "cosine": cosine} for word, cosine in (naming.words if naming else [])],
        "kind": naming and naming.kind,
        "source": concept.source,
        "support": concept.support if concept.hidden_support is None else None,
        "images": concept.images,
        "flags": concept.flags,
        "silhouette": concept.silhouette,
        "effect": concept.effect,
        "effectInterval": concept.effect_interval and list(concept.effect_interval),
        "area": concept.area,
        "tcav": _tcav(concept.tcav),
        "tcavByLayer": {layer: _tcav(one) for layer, one in concept.by_layer.items()},
        "tcavByRound": [{"round": at, **_tcav(one)} for at, one in concept.by_round],
        "taughtBy": provenance.of_ranking(taught),
        "taughtByIsConclusive": bool(taught and taught.is_conclusive),
        "gallery": [
            {"site": site, "file": picture_file(number, rank)} for rank, (site, _) in enumerate(concept.gallery)
        ],
    }


def _tcav(one: Tcav) -> Json:
    return {
        "score": one.score,
        "interval": _wilson(one.score or 0, one.images),
        "images": one.images,
        "sensitivity": one.sensitivity,
        "sensitivityInterval": one.sensitivity_interval and list(one.sensitivity_interval),
        "p": one.p,
        "q": one.q,
        "z": one.z,
        "significant": None if one.q is None else one.q <= FALSE_DISCOVERIES,
        "cavAccuracy": one.accuracy,
        "heldOut": one.held_out,
        "bySite": one.by_site,
        "localBySite": one.local_by_site,
    }


def _wilson(share: float, trials: int) -> list[float] | None:
    estimate = wilson(round(share * trials), trials)
    return [estimate.low, estimate.high] if estimate else None


def _well_measured(concepts: list[Json]) -> list[Json]:
    return [concept for concept in concepts if concept["effect"] is not None and images_with(concept) >= MIN_IMAGES]
