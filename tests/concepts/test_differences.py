"""What a curious hub can work out by combining the replies of a whole run.

The inferences get more than a hub receives or stores: each site's replies before any mask is put on, as well as the
totals. All else that the hub has, such as centroids and CAVs, it computes from those.
"""

import asyncio
from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest
from scipy.linalg import orth

from fedcore.analyses.concepts.kmeans import ClusterSums
from fedcore.analyses.concepts.tcav.activations import Probe
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.scanning import scan
from fedcore.federation.federation import JournalledFederation
from fedcore.models.networks import network_of
from fedcore.pipeline.conduct import conduct
from fedcore.protocol.sums import leaves
from fedcore.site import egress
from fedcore.site.policy import Policy
from tests.concepts import tiles
from tests.harness import experiment_of, federation

PALETTES = {"cat": ["red", "yellow", "blue"], "dog": ["green", "cyan", "blue"]}
CONCEPTS = tiles.PLUGINS | {"models": {"embedder": "plugin:pixels"}, "perClass": 6, "restarts": 2, "curated": 6}
SPEC = {
    "model": {"name": "small_cnn", "imageSize": 32},
    "train": {"rounds": 1, "localEpochs": 1},
    "concepts": CONCEPTS | {"layer": "block3"},  # the widest, so that its activations are linearly independent
}
EXACT = 1e-5  # a distance from a unit vector. It lies far above rounding, and far below the grain.
TOTAL = "all sites"


class Segments(NamedTuple):
    """A site's segments, computed here from the files with no help from the site."""

    embeddings: np.ndarray
    activations: np.ndarray
    patients: np.ndarray


class Seen(NamedTuple):
    replies: dict[str, list]  # by site, and the totals
    members: dict[str, Segments]  # of each site's training images
    non_members: dict[str, Segments]  # of its test images, which are in no sum of embeddings or activations
    findings: object


def segments_of(table, split, probe):
    freeze(scan(table), table.parent / ".run")
    data = Dataset(table.parent / ".run")
    views = [
        tile for e in data.examples(split) for half in np.split(data.image(e), 2) for tile in np.split(half, 2, axis=1)
    ]
    activations = probe(views)
    return Segments(
        unit(np.array(tiles.pixels(views))), activations, np.repeat([e.patient for e in data.examples(split)], 4)
    )


def observe(server, folder, count, policy):
    """Records every reply of a run with `count` sites. Only the last site has white, in its cats."""
    palettes = [PALETTES] * (count - 1) + [PALETTES | {"cat": [*PALETTES["cat"], "white"]}]
    sites = {
        name: tiles.write_patients(folder / name, own, {"train": 6, "val": 3, "test": 3}, seed)
        for seed, (name, own) in enumerate(zip("abc", palettes, strict=False))
    }
    experiment, replies = experiment_of(**SPEC, participation={"sites": count}), defaultdict(list)

    def answering(self, assignment, task, site, answer=egress.Egress.answer):
        if task.work in ("clusters", "concepts"):
            replies[site.name].append(task.run(site))
        return answer(self, assignment, task, site)

    async def summing(self, *arguments, add=JournalledFederation.sum, **options):
        replies[TOTAL].append(total := await add(self, *arguments, **options))
        return total

    async def go():
        async with federation(server, folder / "hub", sites, started=[]) as bed:
            for site in sites:
                await bed.start(site, policy=policy)
            return await conduct(bed.coordinator(experiment.spec), experiment)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDCORE_CACHE", str(folder / "cache"))  # where the sites keep their galleries
        patch.setattr(egress.Egress, "answer", answering)
        patch.setattr(JournalledFederation, "sum", summing)
        results = asyncio.run(go())
    model, findings = results.model, results.findings
    probe = Probe(network_of(model), findings.dictionary.layer)

    def activations(views):
        return probe.activations(np.stack([ResizeCrop(size=32)(view) for view in views]))

    found = (
        {site: segments_of(table, split, activations) for site, table in sites.items()} for split in ("train", "test")
    )
    return Seen(replies, *found, findings)


@pytest.fixture(scope="module", params=[3, 2], ids=["three sites", "two sites"])
def by_default(request, nats_server, tmp_path_factory, _plugins):
    return observe(nats_server, tmp_path_factory.mktemp("default"), request.param, Policy(approval=False))


@pytest.fixture(scope="module")
def ungrouped(nats_server, tmp_path_factory, _plugins):
    policy = Policy(approval=False, leastGroup=1, consent=["updates"])
    return observe(nats_server, tmp_path_factory.mktemp("ungrouped"), 2, policy)


def found_by_subtraction(seen, candidates):
    """How many of the `candidates` are the difference of two clusters' sums whose counts differ by one."""
    embeddings = np.concatenate([own.embeddings for own in candidates.values()])
    is_found = np.zeros(len(embeddings), bool)
    for replies in seen.replies.values():
        steps = [reply for reply in replies if isinstance(reply, ClusterSums)]
        sums = np.unique(
            np.concatenate([np.c_[s.counts.ravel(), s.sums.reshape(s.counts.size, -1)] for s in steps]), axis=0
        )
        assert len(sums) > 10
        larger, smaller = np.nonzero(sums[:, None, 0] - sums[:, 0] == 1)
        for difference in sums[larger, 1:] - sums[smaller, 1:]:
            is_found |= np.linalg.norm(embeddings - difference, axis=1) < EXACT
    return np.count_nonzero(is_found)


def span_of(replies, width):
    """An orthonormal basis of every vector of that `width` in them. A CAV's gradient has an intercept beside it."""
    arrays = [leaf for reply in replies for _, leaf, _ in leaves(reply) if leaf.shape[-1:] in ((width,), (width + 1,))]
    return orth(np.concatenate([array[..., :width].reshape(-1, width) for array in arrays]).T, rcond=1e-9)


def isolated(seen, kind, candidates, together=1):
    """How many sets of so many patients there are for which some combination of replies holds nobody else.

    That is when the span of the replies meets the span of their segments, so it covers single segments and images too.
    """
    found = 0
    for site, own in candidates.items():
        vectors = getattr(own, kind).astype(float)
        span = span_of(seen.replies[site], vectors.shape[1])
        assert 5 < span.shape[1] < vectors.shape[1] - 8 * together  # or else the spans would meet whatever was sent
        for patients in combinations(np.unique(own.patients), together):
            theirs = orth(vectors[np.isin(own.patients, patients)].T)
            found += np.linalg.svd(theirs - span @ (span.T @ theirs), compute_uv=False).min() < EXACT
    return found


def test_subtracting_kmeans_replies_finds_no_more_members_than_non_members(by_default):
    assert found_by_subtraction(by_default, by_default.members) == 0
    assert found_by_subtraction(by_default, by_default.non_members) == 0


@pytest.mark.parametrize("kind", ["embeddings", "activations"])
def test_no_combination_of_replies_isolates_one_patient_or_two(by_default, kind):
    assert [isolated(by_default, kind, by_default.members, together) for together in (1, 2)] == [0, 0]
    assert isolated(by_default, kind, by_default.members, together=3) > 0  # as a group's mean can be found


def test_without_groups_both_inferences_succeed(ungrouped):
    assert found_by_subtraction(ungrouped, ungrouped.members) > 0
    assert found_by_subtraction(ungrouped, ungrouped.non_members) == 0
    for kind in ("embeddings", "activations"):
        assert isolated(ungrouped, kind, ungrouped.members) > 0
        assert isolated(ungrouped, kind, ungrouped.non_members) == 0


def test_a_mark_of_one_site_is_still_a_concept_with_that_site(by_default):
    findings, site = by_default.findings, max(by_default.members)
    colours = findings.dictionary.centres.centroids.reshape(len(findings.concepts), -1, 3).mean(axis=1)
    whites = [concept for concept, colour in zip(findings.concepts, colours, strict=True) if colour.min() > 0.02]
    assert {name for concept in whites for name, images in concept.support.items() if images} == {site}
    assert all("one site" in concept.flags for concept in whites)
