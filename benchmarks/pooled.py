"""Three sites' concepts against those of one site that has all the photos, matched as `fedcore concepts diff` does."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from benchmarks.photos import FOLDER, explained, photos
from fedcore.analyses.concepts.changes import changes
from fedcore.analyses.concepts.dictionary import Dictionary


def measure() -> Iterator[dict[str, Any]]:
    explained("pooled", "--data", (data := photos()), "--sites", 1)
    for split in ("iid", "dirichlet:0.1"):
        for cav in ("exact", "averaged"):
            explained(
                name := f"{split.partition(':')[0]}-{cav}", "--data", data, "--sites", 3, "--split", split, cav=cav
            )
            found = changes(Dictionary.load(FOLDER / "pooled"), Dictionary.load(FOLDER / name))
            centroids = [change.cosine for change in found if change.cosine is not None]
            cavs = [change.cav_cosine for change in found if change.cav_cosine is not None]
            gaps = [
                abs(one - other) for one, other in (c.scores for c in found) if one is not None and other is not None
            ]
            yield {
                "name": f"pooled/{name}",
                "ours": min(cavs),
                "peer": 1,
                "unit": "least cosine between matched CAVs",
                "ratio": min(cavs),
                "matched": [len(centroids), len(found)],
                "withCavs": len(cavs),
                "leastCentroidCosine": min(centroids),
                "meanCavCosine": fmean(cavs),
                "tcavGap": {"mean": fmean(gaps), "most": max(gaps)},
            }
