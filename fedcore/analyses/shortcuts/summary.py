"""The search for shortcuts in summary.json, and its private files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError

from fedcore.analyses.shortcuts.candidate import Candidate
from fedcore.analyses.shortcuts.heatmap_share import HeatmapShare
from fedcore.analyses.shortcuts.intervention import MAX_HIDDEN, NOTABLE_FLIPS, SHAMS, Flips
from fedcore.analyses.shortcuts.workflow import Search
from fedcore.core.errors import DamagedFileError
from fedcore.core.values import Json
from fedcore.data.looks import SiteLook
from fedcore.data.regions import Region
from fedcore.models.classifier import Cue
from fedcore.models.tensor_files import read_tensor_file, write_tensor_file
from fedcore.report.section import EDITS, PRIVATE

FORMAT = 1  # of the file of regions
MAX_LEFT = 0.25  # of a shortcut's flips, for it to count as removed


def of_search(found: Search | None, taught: Mapping[str, Json]) -> Json:
    """`taught` has the fields that provenance adds to the candidates that it traced."""
    if not found:
        return {"shortcuts": [], "reliedOn": [], "shortcutSearch": None}
    written = [_of_candidate(name, one, found.tested) | taught.get(name, {}) for name, one in found.by_id.items()]
    confirmed = [one for one in written if one["verdict"] == "found"]
    return {
        "shortcuts": [one for one in confirmed if one["signs"]],
        "reliedOn": [one for one in confirmed if not one["signs"]],
        "shortcutSearch": {
            "others": [one for one in written if one["verdict"] != "found"],
            "regions": found.has_sought_regions,
            "untried": found.untried,
            "heatmapInMasks": _of_share(found.heatmap_share),
        },
    }


def candidates_in(run: Json) -> list[Json]:
    """All that the search found. Without regions, `shortcuts` may also hold concepts, which provenance reports."""
    if not (search := run.get("shortcutSearch")):
        return []
    return [one for one in (*run["shortcuts"], *run["reliedOn"], *search["others"]) if "verdict" in one]


def of_cue(cue: Cue) -> Json:
    if isinstance(cue, Region):
        return {"kind": "region", "class": cue.label, "isMark": cue.is_mark}
    look = {"look": cue.look.model_dump(mode="json"), "ofClass": cue.is_of_class}
    return {"kind": "appearance", "class": cue.label, "site": cue.sites[0], "sites": cue.sites, **look}


def cue_of(written: Json, regions: Path) -> Cue:
    """A candidate of a summary as a cue again. `regions` is the run's file of them."""
    if written["kind"] == "appearance":
        look = written["look"]
        return SiteLook(sites=written["sites"], label=written["class"], look=look, is_of_class=written["ofClass"])
    try:
        arrays, _ = read_tensor_file(regions, regions, FORMAT)
        vector, centre = arrays[written["id"]], arrays["centre"]
    except (SafetensorError, KeyError, ValueError):
        raise DamagedFileError(regions) from None
    return Region(
        label=written["class"],
        vector=vector,
        centre=centre,
        is_mark=written["isMark"],
        spares_masks="mask" in written["signs"],
    )


def of_flips(flips: Flips) -> Json:
    found, images = flips.estimate(), flips.images
    return {
        "flips": found and found.value,
        "intervals": {"flips": list(found[1:])} if found else {},
        "images": images,
        "edited": flips.edited / images if found else None,
        "sham": flips.by_shams / images / SHAMS if found else None,
    }


def of_change(name: str, cue: Cue, before: Flips, after: Flips) -> Json:
    """A cue's flips before and after a run that was meant to remove it."""
    was, now = of_flips(before), of_flips(after)
    outcome = "untested"
    if was["flips"] is not None and now["flips"] is not None:
        is_gone = now["flips"] <= min(MAX_LEFT * was["flips"], NOTABLE_FLIPS) and now["edited"] < MAX_HIDDEN
        is_faint = max(was["flips"], now["flips"]) < NOTABLE_FLIPS
        outcome = "unconfirmed" if is_faint else "repaired" if is_gone else "failed"
    intervals = {name: own["intervals"].get("flips") for name, own in (("flipsBefore", was), ("flipsAfter", now))}
    shares = {"flipsBefore": was["flips"], "flipsAfter": now["flips"], "editedBefore": was["edited"]}
    shares |= {"editedAfter": now["edited"], "intervals": intervals, "outcome": outcome}
    return {"id": name, "site": None, "sites": [], **of_cue(cue), **shares}


def picture_files(found: Search) -> Iterator[tuple[str, bytes]]:
    for name, one in found.by_id.items():
        pictures = [*one.gallery.values(), *(shown.picture for pair in one.pictures.values() for shown in pair)]
        yield from ((_file(name, place), picture) for place, picture in enumerate(pictures))


def save_regions(found: Search, path: Path) -> bool:
    """Writes the regions' vectors by their ids, if there are any. Some rest on few patients, so it is private."""
    regions = {name: one.cue for name, one in found.by_id.items() if isinstance(one.cue, Region)}
    for first in list(regions.values())[:1]:
        vectors = {name: region.vector.copy() for name, region in regions.items()}
        write_tensor_file(path, vectors | {"centre": first.centre}, {"format": FORMAT})
    return bool(regions)


def _file(name: str, place: int) -> str:
    return f"{PRIVATE}/{EDITS}/{name.removeprefix('s')}-{place}.jpg"


def _of_candidate(name: str, one: Candidate, tested: int) -> Json:
    shown = [(site, bool(at), scored) for site, pair in one.pictures.items() for at, scored in enumerate(pair)]
    return {
        "id": name,
        "site": next(iter(one.sites), None),
        **of_cue(one.cue),
        "sites": one.sites,
        "concept": one.concept,
        "signs": one.signs,
        "link": one.link,
        "share": one.share,
        "verdict": one.verdict,
        "p": one.flips and one.flips.p_value(tested),
        **of_flips(one.flips or Flips.none()),
        "gallery": [{"file": _file(name, place), "site": site} for place, site in enumerate(one.gallery)],
        "pictures": [
            {"file": _file(name, place), "site": site, "edited": is_edited, "probability": scored.probability}
            for place, (site, is_edited, scored) in enumerate(shown, len(one.gallery))
        ],
    }


def _of_share(total: HeatmapShare) -> Json | None:
    if not total.images:
        return None
    return {"images": total.images, "inside": total.inside / total.images, "area": total.area / total.images}
