"""The concepts and their TCAV scores in summary.json and in the report."""

from collections.abc import Iterator

from fedcore.analyses.concepts.changes import Change
from fedcore.analyses.concepts.charts import clustering_curves, concept_maps, tcav_by_round
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.findings import DISQUALIFYING, Concept, Findings
from fedcore.analyses.concepts.tcav.uncertainty import FALSE_DISCOVERY_RATE
from fedcore.analyses.concepts.tcav.workflow import Tcav
from fedcore.analyses.evaluation.intervals import wilson
from fedcore.core.values import Json
from fedcore.report.figures import subject_of
from fedcore.report.section import GALLERIES, PRIVATE, Finding, PictureSource, ReportSection, Rows, rows_from

SHOWN = 3  # concepts that are put first, on the page and in the terminal
MAX_COLUMNS = 12  # sites in a table of TCAV scores
MIN_IMAGES = 3  # an effect that was measured on fewer images is listed, but never put first
SMALL, DECISIVE = 0.1, 1.0  # limits on a concept's area (as a share of the image) and on its effect (in logits)


def picture_file(concept: int, rank: int) -> str:
    """A gallery picture's path. It is made of numbers, because a class's name need not make a safe path."""
    return f"{PRIVATE}/{GALLERIES}/{concept}-{rank}.jpg"


def of_concepts(findings: Findings, taught: dict[str, Json]) -> list[Json]:
    """The `concepts` of summary.json. `taught` has the fields that provenance adds, by the concept's id."""
    return [
        _concept(number, concept, findings.dictionary.name_of(concept.id), taught.get(concept.id))
        for number, concept in enumerate(findings.concepts)
    ]


def of_dictionary(findings: Findings) -> Json:
    """The `dictionary` of summary.json: its version and changes, its completeness, and each class's clustering."""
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

    changes = summary["dictionary"]["changes"]
    about = summary["dictionary"] | {"changes": changes and named(changes, "after")}
    return summary | {"concepts": named(summary["concepts"], "id"), "dictionary": about}


def largest_effects(concepts: list[Json]) -> list[Json]:
    """The well-measured concepts that come first. There are none unless the model was shown to rely on one."""
    measured = _well_measured(concepts)
    return by_effect(measured)[:SHOWN] if any(map(_is_relied_on, measured)) else []


def small_but_decisive(concepts: list[Json]) -> list[Json]:
    """The concepts with most effect for their area. By effect alone, a stamp would hide behind whole objects."""
    found = [c for c in _well_measured(concepts) if c["area"] < SMALL and c["effect"] >= DECISIVE and _is_relied_on(c)]
    return sorted(found, key=lambda concept: -concept["effect"] / concept["area"])[:SHOWN]


def by_effect(concepts: list[Json]) -> list[Json]:
    return sorted(concepts, key=lambda concept: -(concept["effect"] or 0))


def images_with(concept: Json) -> int:
    return concept["images"] if concept["support"] is None else sum(concept["support"].values())


def _concept(number: int, concept: Concept, name: str | None, taught: Json | None) -> Json:
    naming = concept.naming
    return {
        "id": concept.id,
        "class": concept.label,
        "name": name if concept.source == "found" else concept.id.rpartition("/")[2],
        "description": concept.description,
        "namedAt": concept.named_at,
        "words": [{"word": word, "cosine": cosine} for word, cosine in (naming.words if naming else [])],
        "kind": naming and naming.kind,
        "source": concept.source,
        "support": concept.support if concept.hidden_support is None else None,
        "images": concept.images,
        "flags": concept.flags,
        "silhouette": concept.silhouette,
        "stability": concept.stability,
        "effect": concept.effect,
        "effectInterval": concept.effect_interval and list(concept.effect_interval),
        "area": concept.area,
        "tcav": _tcav(concept.tcav),
        "tcavByLayer": {layer: _tcav(one) for layer, one in concept.by_layer.items()},
        "tcavByRound": [{"round": at, **_tcav(one)} for at, one in concept.by_round],
        **(taught or {"taughtBy": [], "taughtByIsConclusive": False}),
        "gallery": [
            {"site": site, "file": picture_file(number, rank)} for rank, (site, _) in enumerate(concept.gallery)
        ],
    }


def _tcav(one: Tcav) -> Json:
    return {
        "score": one.score,
        "interval": list(one.interval) if one.interval else _wilson(one.score or 0, one.images),
        "images": one.images,
        "sensitivity": one.sensitivity,
        "sensitivityInterval": one.sensitivity_interval and list(one.sensitivity_interval),
        "p": one.p,
        "q": one.q,
        "z": one.z,
        "significant": None if one.q is None else one.q <= FALSE_DISCOVERY_RATE,
        "cavAccuracy": one.accuracy,
        "heldOut": one.held_out,
        "bySite": one.by_site,
        "localBySite": one.local_by_site,
    }


def _wilson(share: float, trials: int) -> list[float] | None:
    estimate = wilson(round(share * trials), trials)
    return [estimate.low, estimate.high] if estimate else None


def _well_measured(concepts: list[Json]) -> list[Json]:
    measured = (one for one in concepts if one["effect"] is not None and images_with(one) >= MIN_IMAGES)
    return [one for one in measured if DISQUALIFYING.isdisjoint(one["flags"])]


def _unstable_but_relied_on(concepts: list[Json]) -> list[Json]:
    """Decisive concepts that only their stability keeps from making a finding, the largest effect first."""
    unstable = (one for one in concepts if DISQUALIFYING.intersection(one["flags"]) == {"unstable"})
    relied_on = (one for one in unstable if images_with(one) >= MIN_IMAGES and _is_relied_on(one))
    return by_effect([one for one in relied_on if one["effect"] >= DECISIVE])


def _is_relied_on(concept: Json) -> bool:
    """Whether the confidence interval of the concept's effect lies above 0."""
    return bool(concept["effectInterval"]) and concept["effectInterval"][0] > 0


def described(concept: Json) -> str:
    """A phrase for a concept. Unless a site has named it, its name is a model's guess, and the phrase says so."""
    for site, name in concept["namedAt"].items():
        return f"what {site} calls “{name}” ({concept['id']})"
    if concept["name"]:
        return f"what looks like “{concept['name']}” ({concept['id']})"
    if description := concept.get("description"):
        return f"{description} ({concept['id']})"
    return f"the pattern {concept['id']}"


def _anchors(run: Json) -> dict[str, str]:
    return {concept["id"]: f"concept-{number}" for number, concept in enumerate(run["concepts"])}


def _findings(run: Json) -> Iterator[Finding]:
    told, anchors = {shortcut["concept"] for shortcut in run["shortcuts"]}, _anchors(run)
    # Concepts that the search for shortcuts has tested need no warning for their size alone.
    are_tested = (run.get("shortcutSearch") or {}).get("regions")
    small = [one for one in small_but_decisive(run["concepts"]) if one["id"] not in told]
    if small and not are_tested:
        concept = small[0]
        told.add(concept["id"])
        sentence = (
            f"For {subject_of(run, concept['class'])}, the model leans on {described(concept)}, though that covers "
            f"only {concept['area']:.0%} of an image. Check that it belongs there."
        )
        yield Finding(sentence, anchors[concept["id"]], True, concept["id"])
    largest = next(iter(largest_effects(run["concepts"])), None)
    if largest and largest["id"] not in told and _is_relied_on(largest):
        subject = subject_of(run, largest["class"])
        is_outdone = any(one["effect"] > largest["effect"] for one in _unstable_but_relied_on(run["concepts"]))
        which = "stable concept" if is_outdone else "concept"
        sentence = f"The {which} with the largest effect is {described(largest)}, for {subject}."
        yield Finding(sentence, anchors[largest["id"]], gallery=largest["id"])
    if not largest and any(one["source"] == "found" for one in run["concepts"]):
        yield _none_that_matters(run["concepts"])


def _none_that_matters(concepts: list[Json]) -> Finding:
    found, usable = sum(one["source"] == "found" for one in concepts), _well_measured(concepts)
    if unstable := _unstable_but_relied_on(concepts):
        sentence = (
            f"The concepts cannot say what the model relies on. It does use {len(unstable)} of the {found}, by up to "
            f"{unstable[0]['effect']:.2f} logits, but clustering half of the patients does not find those again. "
            "Lower concepts.perClass, or raise imagesPerClass."
        )
        return Finding(sentence, "concepts", kind="concepts-untested")
    sentence = "No concept was shown to matter to the model. "
    if usable:
        most = max(one["effectInterval"][1] for one in usable)
        sentence += f"Of {found}, {len(usable)} could be tested, and each adds less than {most:.2f} logits."
    else:
        sentence += f"None of the {found} could be tested, as each is unstable, rare or a whole image."
    return Finding(sentence, "concepts", kind="concepts-not-found" if usable else "concepts-untested")


def _table(run: Json) -> Rows:
    flat = []
    for one in run["concepts"]:
        site = next((row["site"] for row in one["taughtBy"]), None)
        flat.append(one["tcav"] | one | {"images": images_with(one), "tcav": one["tcav"]["score"], "taughtBy": site})
    about = ["id", "class", "name", "images", "effect", "area"]
    return rows_from([*about, "tcav", "sensitivity", "q", "significant", "cavAccuracy", "taughtBy"], flat)


def _by_class(run: Json, concepts: list[Json]) -> dict[str, list[Json]]:
    ordered = by_effect(concepts)
    return {name: [one for one in ordered if one["class"] == name] for name in run["classes"]}


def _charts(run: Json) -> Json:
    clustered, concepts = (run["dictionary"] or {}).get("classes"), run["concepts"]
    return {
        "maps": clustered and list(concept_maps(clustered, concepts)),
        "clustering": clustered and list(clustering_curves(clustered, concepts)),
        "followed": any(one["tcavByRound"] for one in concepts) and list(tcav_by_round(_by_class(run, concepts))),
    }


def _variables(run: Json, pictures: PictureSource) -> Json:
    anchors = _anchors(run)
    concepts = [
        one | {"anchor": anchors[one["id"]], "images": images_with(one), "pictures": pictures.with_urls(one["gallery"])}
        for one in run["concepts"]
    ]
    return {
        "anchors": anchors,
        "by_id": {one["id"]: one for one in concepts},
        "classes": _by_class(run, concepts),
        "galleries": {one["id"]: one["pictures"] for one in by_effect(concepts)},
        "largest": largest_effects(concepts),
        "small": small_but_decisive(concepts),
        "shown_sites": [] if run["labels"] is None else list(run["sites"])[:MAX_COLUMNS],
        "largest_effect": max((abs(concept["effect"] or 0) for concept in concepts), default=0) or 1,
    }


def _links(run: Json) -> dict[str, str]:
    return {"highlights" if largest_effects(run["concepts"]) else "concepts": "Concepts"} if run["concepts"] else {}


SECTION = ReportSection(
    "analyses/concepts/section.html.jinja",
    position=80,
    findings_position=60,
    findings=_findings,
    tables=lambda run: [("concepts", _table(run))],
    charts=_charts,
    variables=_variables,
    links=_links,
)
CATALOGUE = ReportSection("analyses/concepts/catalogue.html.jinja", position=130)  # the longest, so it comes last
