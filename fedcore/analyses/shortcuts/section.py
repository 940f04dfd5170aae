"""Shortcuts in the report."""

from collections import Counter
from collections.abc import Iterator

from fedcore.analyses.shortcuts.intervention import NOTABLE_FLIPS
from fedcore.analyses.shortcuts.summary import candidates_in
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.data.looks import Look
from fedcore.report.section import Finding, PictureSource, ReportSection, rows_from

MAX_NAMED = 2
NO_WAY_TO_TELL = "Nothing in the data can tell whether that belongs to the class."
SIGNS = {
    "appearance": "It is a property of the whole picture, and the class does not look so at the other sites.",
    "site": "The class's images at the other sites lack it.",
    "frame": "It lies at the edge of the picture.",
    "mask": "It lies outside the masks.",
}


def name_of(one: Json) -> str:
    """A candidate in a few words."""
    if one["kind"] == "region":
        return f"the pattern {one['id']}"
    return f"the look of {_whose(one)} {one['class'] + ' ' if one['ofClass'] else ''}images"


def _whose(one: Json) -> str:
    *others, last = (f"{site}'s" for site in one["sites"])
    return f"{listing(others)} and {last}" if others else last


def findings(run: Json) -> Iterator[Finding]:
    if not run.get("shortcutSearch"):
        return
    for first, *alike in _grouped([one for one in candidates_in(run) if one["verdict"] == "found" and one["signs"]]):
        advice = f'Give "fedcore repair" its id, {first["id"]}.'
        advice += f" See also {listing(one['id'] for one in alike)}, for the same class." if alike else ""
        sentence = f"{_what_is_taken(first)} {_effect(first)}{_teacher(first)} {advice}"
        yield Finding(sentence, _anchor(first), True, _anchor(first), kind="shortcut", sites=first["sites"])
    for first, *_ in _grouped([one for one in run["reliedOn"] if one["site"]]):
        what = name_of(first) + (f", which are {_look(first)}" if first["kind"] == "appearance" else "")
        where = f", which only {first['site']} has" if first["kind"] == "region" else ""
        sentence = f"For {first['class']}, the model relies on {what}{where}. {_effect(first)} {NO_WAY_TO_TELL}"
        yield Finding(sentence, _anchor(first), kind="relied-on", sites=first["sites"])
    if shared := [one for one in run["reliedOn"] if not one["site"]]:
        patterns = listing(f"{one['id']} for {one['class']}" for one in shared)
        sentence = f"The model relies on patterns that show no sign of being shortcuts: {patterns}. See the pictures."
        yield Finding(sentence, _anchor(shared[0]), kind="relied-on")
    if undecided := [one for one in candidates_in(run) if one["verdict"] == "untested" and one["signs"]]:
        names = " or ".join(list(dict.fromkeys(map(name_of, undecided)))[:MAX_NAMED])
        sentence = f"The test cannot say whether the model takes {names} for a class."
        sentence += " Other tests are open too." * (len(undecided) > MAX_NAMED)
        sites = sorted({site for one in undecided for site in one["sites"]})
        yield Finding(sentence, "shortcuts", kind="shortcut-untested", sites=sites)
    elif not any(one["verdict"] == "found" and one["signs"] for one in candidates_in(run)):
        yield _without_a_shortcut(run)


def _without_a_shortcut(run: Json) -> Finding:
    verdicts = Counter(one["verdict"] for one in candidates_in(run))
    unsought = "" if run["shortcutSearch"]["regions"] else " Patterns, such as stamps, were not looked for."
    if not (cleared := verdicts["not found"]):
        why = "no candidate was cleared or confirmed as one" if verdicts else "the search proposed no candidate"
        sentence = f"Whether the model takes a shortcut could not be tested, as {why}.{unsought}"
        return Finding(sentence, "shortcuts", kind="shortcut-untested")
    sentence = (
        f"The search confirmed no shortcut. For {cleared} of its {verdicts.total()} candidates, the test rules out "
        f"that the cue turns {NOTABLE_FLIPS:.0%} of the answers. Cues that it missed were not tested.{unsought}"
    )
    return Finding(sentence, "shortcuts", kind="shortcut-not-found")


def _grouped(confirmed: list[Json]) -> list[list[Json]]:
    """One mark is often found as several patterns, and as a look too. The clearest of each group comes first."""
    groups: dict[object, list[Json]] = {}
    for one in confirmed:
        groups.setdefault((one["class"], *one["sites"]), []).append(one)
    return list(groups.values())


def _what_is_taken(one: Json) -> str:
    if one["kind"] == "appearance":
        return f"The model takes {name_of(one)}, which are {_look(one)}, for {one['class']}."
    where = f", which is on {_whose(one)} {one['class']} images," if one["sites"] else ""
    return f"The model takes {name_of(one)}{where} for {one['class']}. {SIGNS[one['signs'][0]]}"


def _effect(one: Json) -> str:
    edit = "Pasting it onto other classes' images" if one["kind"] == "region" else "Giving other images that look"
    turned = f"{one['edited']:.0%} of the model's right answers into {one['class']}"
    return f"{edit} turns {turned}, and a sham edit {one['sham']:.0%}."


def _teacher(one: Json) -> str:
    """Some site always leads, so one that lacks the cue is named only if it added more than all the others."""
    first = one["taughtBy"][0] if one.get("taughtByIsConclusive") else None
    is_named = first and (first["site"] in one["sites"] or first["share"] > 0.5)
    return f" In this run, the updates of {first['site']} added most to that." if first and is_named else ""


def _look(one: Json) -> str:
    return Look.model_validate(one["look"]).in_words()


def _anchor(one: Json) -> str:
    return f"cue-{one['id']}"


def _variables(run: Json, pictures: PictureSource) -> Json:
    shown = [one | {key: pictures.with_urls(one[key]) for key in ("pictures", "gallery")} for one in candidates_in(run)]
    return {
        "candidates": shown,
        "edits": {_anchor(one): one["pictures"] for one in shown},
        "cue_name": name_of,
        "look_in_words": _look,
        "sign_sentences": SIGNS,
        "notable_flips": NOTABLE_FLIPS,
    }


COLUMNS = ["id", "kind", "site", "class", "verdict", "flips", "edited", "sham", "images", "p", "link", "share"]
SECTION = ReportSection(
    "analyses/shortcuts/section.html.jinja",
    position=33,
    findings_position=8,
    findings=findings,
    tables=lambda run: [("shortcuts", rows_from(COLUMNS, candidates_in(run)))],
    variables=_variables,
    links=lambda run: {"shortcuts": "Shortcuts"} if run.get("shortcutSearch") else {},
)
