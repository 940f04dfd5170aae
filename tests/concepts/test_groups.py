"""The fixed groups in which a site's segments and images enter sums."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.analyses.concepts.completeness import DifferentiatePresence
from fedcore.analyses.concepts.kmeans import Centres, Clusters, ClusterSums
from fedcore.analyses.concepts.microaggregation import NO_GROUP, microaggregate
from fedcore.analyses.concepts.projection import MapSegments, Planes
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import Collection, collection_of
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.analyses.concepts.tcav.examples import Curation, HistogramTypicality
from fedcore.data.dataset import freeze
from fedcore.data.scanning import scan
from fedcore.models.foundation.catalogue import digests_of
from fedcore.spec.concepts import ConceptSpec
from tests.concepts import tiles
from tests.sites import site_at

PALETTES = {"cat": ["red", "yellow", "blue"], "dog": ["green", "cyan", "blue"]}


@given(st.integers(0, 2**32), st.integers(2, 6), st.integers(1, 8))
def test_a_group_has_enough_patients_and_one_segment_of_each(seed, size, count):
    random = np.random.default_rng(seed)
    patients = random.choice(count, 40, p=random.dirichlet(np.ones(count)))
    groups = microaggregate(random.integers(-1, 2, (40, 3)).astype(float), patients, size)  # with many ties
    members = [patients[groups == group] for group in set(groups) - {NO_GROUP}]
    assert all(len(set(own)) == len(own) >= size for own in members)
    left_out = set(patients[groups == NO_GROUP])
    assert len(left_out) < size
    assert all(left_out <= set(own) for own in members)


@pytest.mark.parametrize("stamped", [3, 4, 5, 8])
def test_a_few_copies_of_a_stamp_are_grouped_with_one_another(stamped):
    random = np.random.default_rng(stamped)
    things = random.normal(size=(10, 64))[random.integers(10, size=300)] + 0.5 * random.normal(size=(300, 64))
    stamps = random.normal(size=64) + 0.2 * random.normal(size=(stamped, 64))
    groups = microaggregate(np.vstack([stamps, things]), np.r_[:stamped, np.arange(300) % 30], 3)
    assert NO_GROUP not in groups
    assert not set(groups[:stamped]) & set(groups[stamped:])


def test_a_cluster_of_one_group_is_not_split_for_ever():
    mean = unit(np.random.default_rng(0).normal(size=(3, 8))).mean(axis=0, keepdims=True)
    start = Clusters.one_each(1, [4], 8)
    moved = start.moved_to(ClusterSums.of(mean, np.zeros(1, int), np.array([3]), start.centroids, start.live))
    assert (moved.scatter.sum() > 1, moved.can_split) == (True, False)


@pytest.fixture(scope="module")
def site(tmp_path_factory, _plugins):
    folder = tmp_path_factory.mktemp("site")
    table = tiles.write_patients(folder / "data", PALETTES, {"train": 20, "val": 3, "test": 3}, seed=0)
    tiles.write_tiles(folder / "data/_concepts", {"warm": ["red"]}, 10, seed=1)
    freeze(scan(table), folder)
    return replace(site_at(folder), least_patients=3)


def recipe_of(**settings):
    spec = ConceptSpec(**tiles.PLUGINS | settings)
    return Recipe(spec=spec, classes=list(PALETTES), features=3, digests=digests_of(spec))


def centres_of(*colours):
    centroids = unit(np.array([tiles.COLOURS[colour] for colour in colours]) - 127.25)
    return Centres(centroids=np.tile(centroids, (2, 1)), classes=np.repeat([0, 1], len(colours)))


def groups_of(segments):
    names = [
        (segments.examples[image].digest, place)
        for image, place in zip(segments.images, segments.mask_indices, strict=True)
    ]
    return {frozenset(names[row] for row in np.flatnonzero(segments.groups == group)) for group in segments.groups}


def test_runs_with_other_samples_or_a_filter_share_their_groups(site):
    every = groups_of(collection_of(site, recipe_of()))
    samples = {frozenset(groups_of(collection_of(site, recipe_of(imagesPerClass=n)))) for n in range(1, 42)}
    assert len(samples) > 2
    assert all(set() < sample <= every for sample in samples)
    assert set() < groups_of(collection_of(site, recipe_of(filter="plugin:reddish"))) < every


@pytest.mark.parametrize("cav", ["exact", "averaged"])
def test_every_choice_of_examples_is_of_whole_groups_of_enough_patients(site, monkeypatch, cav):
    random = np.random.default_rng(0)
    monkeypatch.setattr(Collection, "image_text_vectors", lambda _, rows: unit(random.normal(size=(len(rows), 4))))
    monkeypatch.setattr(Collection, "text_vectors", lambda _, words: np.eye(4)[: len(words)])
    own = [{"name": "warm"}, {"name": "ruler", "prompt": "a ruler"}]
    recipe, centres = recipe_of(curated=10, mostPerSite=23, own=own, cav=cav), centres_of("red", "cyan", "blue")
    curation, segments = Curation(recipe=recipe, centres=centres), collection_of(site, recipe)
    examples = curation.examples(site)
    patients = np.array([e.unit for e in (*segments.examples, *site.data.manifest.concept_examples)])[examples.images]
    assert min(len(set(patients[examples.groups == group])) for group in examples.groups) == 3

    chosen = [rows for choice in curation.choices(examples) for rows in choice]
    owners = segments.owners(centres)
    sets = [
        *(rows[examples.is_held_out[rows] == side] for rows in chosen for side in (False, True)),
        *segments.typical_groups(centres, 4),
        *(np.flatnonzero(owners == concept) for concept in range(len(centres))),
    ]
    assert all(len(rows) for rows in chosen[-4:])
    for rows in sets:
        assert sorted(rows) == np.flatnonzero(np.isin(examples.groups, examples.groups[rows])).tolist()


def test_no_cell_of_the_map_or_of_a_histogram_has_fewer_than_a_group(site):
    recipe, centres = recipe_of(), centres_of("red", "cyan", "blue")
    close_up = Planes(origins=centres.centroids[:2], axes=np.tile(30 * np.eye(3)[1:], (2, 1, 1)))
    tasks = (
        MapSegments(recipe=recipe, planes=close_up),
        HistogramTypicality(curation=Curation(recipe=recipe, centres=centres)),
    )
    for task in tasks:
        grouped, single = (task.run(replace(site, least_patients=least)).counts for least in (3, 1))
        assert grouped[grouped > 0].min() >= 3 > single[single > 0].min()


def test_completeness_gradients_do_not_tell_which_image_of_a_group_has_a_concept(site, monkeypatch):
    recipe, centres = recipe_of(), centres_of("red", "cyan", "blue")
    weights = np.random.default_rng(0).normal(size=(1, 14))
    task, (red, _, blue) = DifferentiatePresence(recipe=recipe, centres=centres, weights=weights), centres.centroids[:3]

    def gradients(least, first_two):
        def embedded(site, recipe, examples, with_image_text=False):
            return [*first_two, *[centres.centroids[1:2]] * (len(examples) - 2)]

        monkeypatch.setattr("fedcore.analyses.concepts.completeness.embedded", embedded)
        return task.run(replace(site, least_patients=least, memory={})).gradients

    apart, together = [red[None], blue[None]], [np.array([red, blue]), np.empty((0, 3))]
    np.testing.assert_array_equal(gradients(3, apart), gradients(3, together))
    assert not np.allclose(gradients(1, apart), gradients(1, together))


def test_a_recipe_that_spares_the_training_images_segments_none_of_them(site):
    recipe = recipe_of().model_copy(update={"spares_training_images": True})
    assert Counter(example.split for example in collection_of(site, recipe).examples) == {"val": 12, "test": 12}
