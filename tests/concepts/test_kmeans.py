import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, silhouette_samples

from fedcore.analyses.concepts.clustering import AssignSegments, Silhouettes, clustering_of
from fedcore.analyses.concepts.kmeans import Clusters, ClusterSums, nearest, silhouettes
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.stability import mean_jaccard
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.bus.codec import MalformedError
from fedcore.protocol.sums import Sum, added
from fedcore.spec.concepts import ConceptSpec


def sums_of(points, centroids, live):
    return ClusterSums.of(points, np.zeros(len(points), int), np.ones(len(points), int), centroids, live)


def step(clusters, points, sites=3):
    running = Sum(ClusterSums.zero(clusters.centroids))
    for share in np.array_split(points, sites):
        running.add(sums_of(share, clusters.centroids, clusters.live))
    return clusters.moved_to(running.total())


def grown(points, k, restarts=1):
    clusters, random = step(Clusters.one_each(1, [k] * restarts, points.shape[1]), points), np.random.default_rng(0)
    for _ in range(5):
        clusters = clusters.split(random)
        for _ in range(4):
            clusters = step(clusters, points)
    return clusters


@given(st.integers(0, 2**32), st.integers(1, 7))
def test_one_federated_step_is_one_lloyd_step_however_the_points_are_spread(seed, sites):
    points = unit(np.random.default_rng(seed).normal(size=(60, 5)))
    start = Clusters.at(points[None, None, :4], np.ones((1, 1, 4), bool))
    expected = KMeans(4, init=points[:4], n_init=1, max_iter=1).fit(points).cluster_centers_
    np.testing.assert_allclose(step(start, points, sites).centroids[0, 0], expected, atol=1e-12)


def test_splitting_from_the_mean_finds_planted_groups():
    random = np.random.default_rng(1)
    truth = np.repeat(np.arange(6), [80, 60, 40, 30, 20, 20])
    points = unit(random.normal(size=(6, 32))[truth] + 0.2 * random.normal(size=(len(truth), 32)))
    centroids = grown(points, 6, restarts=8).best_restarts(8).centroids[0, 0]
    assert adjusted_rand_score(truth, nearest(points, centroids, np.ones(len(centroids), bool))) == 1


def test_scatter_needs_only_sums_and_counts():
    points = unit(np.random.default_rng(0).normal(size=(50, 4)))
    mean = step(Clusters.one_each(1, [1], 4), points)
    assert mean.scatter.item() == pytest.approx(((points - points.mean(axis=0)) ** 2).sum())


def test_fewer_distinct_segments_than_clusters_give_fewer_concepts():
    best = grown(np.repeat(np.eye(3), [3, 2, 1], axis=0), 15).best_restarts(1)
    np.testing.assert_allclose(best.centroids[best.live][np.argsort(-best.counts[best.live])], np.eye(3))
    assert not best.can_split


def test_two_halves_of_one_thing_become_one_concept():
    points = unit(np.array([[1, 0.05]] * 5 + [[1, -0.05]] * 3 + [[1, 0.4]] * 2))
    whole = grown(points, 3).best_restarts(1).merge_duplicates()
    found = dict(zip(whole.counts[whole.live].tolist(), whole.centroids[whole.live], strict=True))
    np.testing.assert_allclose([found[8], found[2]], [points[:8].mean(axis=0), points[8]])


def test_a_broad_concept_that_was_cut_up_is_whole_again_and_tight_ones_as_near_stay_apart():
    random, axes = np.random.default_rng(0), np.eye(40)
    broad = unit(axes[0] + random.normal(0, 0.08, (300, 40)) + np.outer(random.normal(0, 0.16, 300), axes[1]))
    tight = unit(np.repeat([axes[2] + 0.15 * axes[3], axes[2] - 0.15 * axes[3]], 50, axis=0))  # a cosine of 0.956
    halves = [broad[broad[:, 1] > 0].mean(axis=0), broad[broad[:, 1] <= 0].mean(axis=0)]
    assert unit(halves[0]) @ unit(halves[1]) < 0.98
    start = Clusters.at(np.array([[[*halves, tight[0], tight[-1]]]]), np.ones((1, 1, 4), bool), 4)
    merged = step(start, np.concatenate([broad, tight])).merge_duplicates()
    assert merged.counts.tolist() == [[[300, 0, 50, 50]]]


def test_a_cluster_that_runs_empty_is_filled_by_splitting_the_widest():
    points = unit(np.array([[1, 0.1], [1, -0.1], [0.5, 1], [-0.5, 1]]))
    emptied = step(Clusters.at(np.array([[[[1.0, 0], [0, 1], [-1, -1]]]]), np.ones((1, 1, 3), bool), 3), points)
    assert (emptied.counts.tolist(), emptied.can_split) == ([[[2, 2, 0]]], True)
    assert step(emptied.split(np.random.default_rng(0)), points).counts.tolist() == [[[2, 1, 1]]]


@given(st.integers(0, 2**32), st.integers(2, 12))
def test_silhouettes_from_sums_and_counts_equal_scikit_learns(seed, k):
    points = unit(np.random.default_rng(seed).normal(size=(30, 4)))
    centroids, live = np.vstack([points[:k], [9, 9, 9, 9]]), np.ones((1, 1, k + 1), bool)  # the last stays empty
    owners, total = nearest(points, centroids), sums_of(points, centroids[None, None], live)
    found = silhouettes(points, owners, total.sums[0, 0], total.counts[0, 0])
    np.testing.assert_allclose(found, silhouette_samples(points, owners, metric="cosine"), atol=1e-9)


def test_where_two_values_of_k_merge_to_one_size_the_curve_shows_the_silhouette_of_the_chosen_one():
    counts = np.array([[[5, 5, 0], [6, 4, 0]]])  # K = 2, and K = 3 after a merge
    best = Clusters.at(np.ones((1, 2, 3, 2)), counts > 0, np.array([2, 3])).model_copy(update={"counts": counts})
    measured = Silhouettes(sums=counts * np.array([[0.8], [0.3]]), counts=counts)
    recipe = Recipe(spec=ConceptSpec(per_class="auto"), classes=["cat"], features=2, digests={})
    found = clustering_of(recipe, best, measured, None)
    assert found.silhouettes == pytest.approx([0.8, 0.8])
    assert found.curves["cat"].silhouettes == [(2, pytest.approx(0.8))]


def test_a_large_site_weighs_no_more_than_the_cap_and_a_reply_that_claims_more_is_refused():
    centroids, live = np.zeros((1, 1, 1, 2)), np.ones((1, 1, 1), bool)
    large, small = (sums_of(np.eye(2)[[axis] * n], centroids, live) for axis, n in [(0, 900), (1, 10)])
    moved = Clusters.at(centroids, live).moved_to(
        added(ClusterSums.zero(centroids), [large.capped(30), small.capped(30)])
    )
    assert moved.centroids[0, 0, 0] == pytest.approx([0.75, 0.25])
    task = AssignSegments.model_construct(cap=30)
    task.validate_reply(large.capped(30))
    for reply, why in [(large, "more than 30"), (large.model_copy(update={"counts": small.counts}), "longer")]:
        with pytest.raises(MalformedError, match=why):
            task.validate_reply(reply)


def test_stability_is_the_mean_jaccard_overlap_with_the_likest_cluster_of_the_same_class():
    overlaps = np.array([[[8, 2], [0, 10]], [[0, 10], [10, 0]], [[5, 5], [5, 5]]])
    expected = [(8 / 10 + 1) / 2, (10 / 12 + 1) / 2, 5 / 10]
    assert mean_jaccard(overlaps, np.array([0, 0, 1])) == pytest.approx(expected)
