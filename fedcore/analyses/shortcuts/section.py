"""Shortcuts in summary.json and in the report."""

import math
from collections.abc import Iterator

from fedcore.analyses.shortcuts.intervention import NOTABLE_FLIPS, SHAMS, Flips
from fedcore.analyses.shortcuts.workflow import Search, Tested
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.section import EDITS, PRIVATE, Finding, PictureSource, ReportSection, rows_from

VISIBLE_SHIFT, VISIBLE_GAIN = 0.02, math.log(1.15)  # below which a part of a look goes unnamed
NEXT_STEP = 'Give "fedcore repair" its id, {id}.'
NO_WAY_TO_TELL = "The sites share too few patients of any class to tell whether that is the camera or the class."


def of_search(found: Search | None) -> Json:
    """The summary's fields. The ids follow the order of the flips."""
    if not found:
        return {"shortcuts": [], "reliedOn": [], "shortcutSearch": None}
    written = [_of_tested(number, one, len(found.tested)) for number, one in _numbered(found)]
    confirmed = [one for one in written if one["verdict"] == "found"]
    others = [one for one in written if one["verdict"] != "found"]
    return {
        "shortcuts": [one for one in confirmed if one["controlled"]],
        "reliedOn": [one for one in confirmed if not one["controlled"]],
        "shortcutSearch": {"others": others, "untried": found.untried, "whyNone": found.why_none},
    }


def of_flips(flips: Flips) -> Json:
    found, images = flips.estimate(), flips.images
    return {
        "flips": found and found.value,
        "intervals": {"flips": list(found[1:])} if found else {},
        "images": images,
        "edited": flips.edited / images if found else None,
        "sham": flips.by_shams / images / SHAMS if found else None,
    }


def picture_files(found: Search) -> Iterator[tuple[str, bytes]]:
    for number, one in _numbered(found):
        for place, shown in enumerate(shown for pair in one.pictures.values() for shown in pair):
            yield _file(number, place), shown.picture


def _numbered(found: Search) -> list[tuple[int, Tested]]:
    def rank(one: Tested) -> tuple[bool, float]:
        estimate = one.flips.estimate()
        return one.flips.verdict(len(found.tested)) != "found", -(estimate.value if estimate else -1)

    return list(enumerate(sorted(found.tested, key=rank), 1))


def _file(number: int, place: int) -> str:
    return f"{PRIVATE}/{EDITS}/{number}-{place}.jpg"


def _of_tested(number: int, one: Tested, candidates: int) -> Json:
    shown = [(site, answered) for site, pair in one.pictures.items() for answered in pair]
    return {
        "id": f"s{number}",
        "kind": "appearance",
        "class": one.candidate.label,
        "site": one.candidate.site,
        "concept": None,
        "look": one.candidate.look.model_dump(mode="json"),
        "controlled": one.is_controlled,
        "verdict": one.flips.verdict(candidates),
        "p": one.flips.p_value(candidates),
        **of_flips(one.flips),
        "pictures": [
            {"file": _file(number, place), "site": site, "edited": bool(place % 2), "probability": answered.probability}
            for place, (site, answered) in enumerate(shown)
        ],
    }


def in_words(look: Json) -> str:
    """The visible parts of a look, such as "redder and less sharp"."""
    red, green, blue = look["shift"]
    parts = [
        ((red - (green + blue) / 2) / VISIBLE_SHIFT, "redder in colour", "less red in colour"),
        ((blue - green) / VISIBLE_SHIFT, "bluer", "less blue"),
        ((red + green + blue) / 3 / VISIBLE_SHIFT, "brighter", "darker"),
        (look["contrast"] / VISIBLE_GAIN, "higher in contrast", "lower in contrast"),
        (look["detail"] / VISIBLE_GAIN, "sharper", "less sharp"),
    ]
    clearest = sorted((part for part in parts if abs(part[0]) >= 1), key=lambda part: -abs(part[0]))[:2]
    return " and ".join(more if size > 0 else less for size, more, less in clearest) or "faintly different"


def confirmed(run: Json) -> list[Json]:
    """The looks that the model relies on. The other shortcuts are concepts, which provenance reports."""
    return [one for one in (*run["shortcuts"], *run.get("reliedOn", ())) if one.get("kind") == "appearance"]


def _candidates(run: Json) -> list[Json]:
    return confirmed(run) + (run.get("shortcutSearch") or {}).get("others", [])


def findings(run: Json) -> Iterator[Finding]:
    for one in confirmed(run):
        site, label, anchor = one["site"], one["class"], f"look-{one['id']}"
        effect = (
            f"Giving other sites' images that look turns {one['edited']:.0%} of the model's right answers into "
            f"{label}, and a sham edit {one['sham']:.0%}."
        )
        if one["controlled"]:
            sentence = f"The model takes the look of {site}'s images, which are {in_words(one['look'])}, for {label}."
            yield Finding(f"{sentence} {effect} {NEXT_STEP.format(**one)}", anchor, True, kind="shortcut", sites=[site])
        else:
            sentence = f"For {label}, the model relies on {site}'s images being {in_words(one['look'])}."
            yield Finding(f"{sentence} {effect} {NO_WAY_TO_TELL}", anchor, kind="relied-on", sites=[site])
    if open_at := sorted({one["site"] for one in _candidates(run) if one["verdict"] == "untested"}):
        sentence = f"The test cannot say whether the model takes the look of {listing(open_at)} for a class."
        yield Finding(sentence, "shortcuts", kind="shortcut-untested", sites=open_at)


def _variables(run: Json, pictures: PictureSource) -> Json:
    return {
        "looks": [one | {"pictures": pictures.with_urls(one["pictures"])} for one in confirmed(run)],
        "candidates": _candidates(run),
        "look_in_words": in_words,
        "notable_flips": NOTABLE_FLIPS,
    }


COLUMNS = ["id", "site", "class", "verdict", "flips", "edited", "sham", "images", "p"]
SECTION = ReportSection(
    "analyses/shortcuts/section.html.jinja",
    position=33,
    findings_position=8,
    findings=findings,
    tables=lambda run: [("shortcuts", rows_from(COLUMNS, _candidates(run)))],
    variables=_variables,
    links=lambda run: {"shortcuts": "Shortcuts"} if run.get("shortcutSearch") else {},
)
