import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from fedcore.concepts.kmeans import Clusters, ClusterSums, nearest
from fedcore.concepts.tcav import unit
from fedcore.federation.sums import Sum


def step(clusters, points, sites=3):
    running = Sum(ClusterSums.zero(clusters.centroids))
    for share in np.array_split(points, sites):
        running.add(ClusterSums.of(share, np.zeros(len(share), int), clusters.centroids, clusters.live))
    return clusters.moved_to(running.total())


def grown(points, k, restarts=1):
    clusters, random = step(Clusters.one_each(1, restarts, k, points.shape[1]), points), np.random.default_rng(0)
    for _ in range(5):
        clusters = clusters.split(random)
        for _ in range(4):
            clusters = step(clusters, points)
    return clusters


@given(st.integers(0, 2**32), st.integers(1, 7))
def test_one_federated_step_is_one_lloyd_step_however_the_points_are_spread(seed, sites):
    points = unit(np.random.default_rng(seed).normal(size=(60, 5)))
    start = Clusters(centroids=points[None, None, :4], live=np.ones((1, 1, 4), bool), counts=np.zeros((1, 1, 4), int))
    expected = KMeans(4, init=points[:4], n_init=1, max_iter=1).fit(points).cluster_centers_
    np.testing.assert_allclose(step(start, points, sites).centroids[0, 0], expected, atol=1e-12)


def test_splitting_from_the_mean_finds_planted_groups():
    random = np.random.default_rng(1)
    truth = np.repeat(np.arange(6), [80, 60, 40, 30, 20, 20])
    points = unit(random.normal(size=(6, 32))[truth] + 0.2 * random.normal(size=(len(truth), 32)))
    centroids, _ = grown(points, 6, restarts=8).tightest()
    assert adjusted_rand_score(truth, nearest(points, centroids, np.ones(len(centroids), bool))) == 1


def test_scatter_needs_only_sums_and_counts():
    points = unit(np.random.default_rng(0).normal(size=(50, 4)))
    mean = step(Clusters.one_each(1, 1, 1, 4), points)
    assert mean.scatter.item() == pytest.approx(((points - points.mean(axis=0)) ** 2).sum())


def test_fewer_distinct_segments_than_clusters_give_fewer_concepts():
    centroids, _ = grown(np.repeat(np.eye(3), [3, 2, 1], axis=0), 15).tightest()
    np.testing.assert_allclose(centroids, np.eye(3))
