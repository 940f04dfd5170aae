"""Golf balls turn up among one site's churches. Does the next dictionary report them as new, and keep the other ids?

Two controls start from the same dictionary: the same photos again, and as many more photos of churches.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.data import by_site, real_data
from benchmarks.photos import FOLDER, PER_CLASS, explained, photos
from benchmarks.runs import linked
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan

ADDED, SITE, HOST = 10, "site-2", "church"


def measure() -> Iterator[dict[str, Any]]:
    earlier = len(explained("iid-exact", cav="exact")["concepts"])
    for arm, label in {"golf-balls": "golf_ball", "more-churches": HOST, "unchanged": None}.items():
        shards = by_site(Sharding().partition(scan(photos()), 3, 0))
        folders = {site: linked(shard, FOLDER / f"{arm}-{site}") for site, shard in shards.items()}
        for file in _unused(label) if label else []:
            if not (link := folders[SITE] / "train" / HOST / file.name).is_symlink():
                link.symlink_to(file)
        summary = explained(arm, *(f"--site={site}={path}" for site, path in folders.items()), dictionary="iid-exact")
        changes, support = summary["dictionary"]["changes"], {c["id"]: c["support"] for c in summary["concepts"]}
        kept = sum(change["before"] == change["after"] for change in changes)
        yield {
            "name": f"newcomer/{arm}",
            "ours": kept,
            "peer": earlier,
            "unit": "ids that are kept",
            "ratio": kept / earlier,
            "new": {change["after"]: support[change["after"]] for change in changes if change["status"] == "new"},
            "drifted": [change["after"] for change in changes if change["status"] == "drifted"],
        }


def _unused(label: str) -> list[Path]:
    root = real_data("imagenet-nette5")
    files = [root / example.file for example in scan(root, [label]).examples if example.split == "train"]
    return files[PER_CLASS["train"] :][:ADDED]
