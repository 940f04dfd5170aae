"""Regions among patch tokens: mining, pasting, the signs of a shortcut, erasure, and the heatmap's share in a mask."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.linalg import sqrtm
from scipy.optimize import minimize

from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.analyses.edits import RegionEditor
from fedcore.analyses.patches import Sampling, centred
from fedcore.analyses.shortcuts import erasure, mining
from fedcore.analyses.shortcuts.discovery import Pattern, distinct
from fedcore.analyses.shortcuts.heatmap_share import share_inside
from fedcore.analyses.shortcuts.presence import FRAME, Links, Places, Presence
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.regions import GRID, Cutout, Region, patches_in
from fedcore.data.scanning import scan
from fedcore.protocol.sums import added
from fedcore.spec.dataset import DatasetSpec
from tests.pictures import write_classes
from tests.sites import site_with

WIDTH = 64


def patches_of(tokens, least_patients=1):
    site = SimpleNamespace(least_patients=least_patients)
    return SimpleNamespace(site=site, examples=tokens, centred=lambda rows, centre: centred(tokens[rows], centre))


@pytest.mark.parametrize("marked", [30, 15, 0])
def test_a_mark_of_four_patches_is_mined_from_half_of_a_class_and_none_from_a_clean_one(marked):
    random = np.random.default_rng(0)
    tokens, mark = random.normal(size=(60, GRID**2, WIDTH)), unit(random.normal(size=WIDTH))
    tokens[:marked, 7:11] += 25 * mark
    found = mining.marks(patches_of(tokens), np.arange(60) < 30, np.zeros(WIDTH), random)
    assert [vector @ mark > 0.95 for vector, _ in found[:1]] == [True] * bool(marked)


def test_no_group_of_patches_is_of_fewer_patients_than_the_policy_allows():
    random = np.random.default_rng(0)
    tokens = random.normal(size=(20, GRID**2, WIDTH))
    tokens[0, :, 0] += 50  # one patient's tattoo

    def has_the_tattoo(least):
        groups = mining.common_groups(patches_of(tokens, least), np.zeros(WIDTH), random)
        assert min(patients for _, patients in groups) >= least
        return any(vector[0] > 0.9 for vector, _ in groups)

    assert has_the_tattoo(least=1)
    assert not has_the_tattoo(least=3)


def test_with_noise_no_training_image_is_cut_into_patches(tmp_path):
    site = site_with(tmp_path, train={"cat": 9, "dog": 2}, val={"cat": 2, "dog": 2}, test={"cat": 3})

    def sampled(images, is_noisy):
        examples = Sampling(images=images, spares_training_images=is_noisy).examples(site, ["cat", "dog"])
        return {one.split for one in examples}, sorted(one.label for one in examples)

    assert sampled(4, is_noisy=False) == ({"train"}, ["cat", "cat", "dog", "dog"])
    assert sampled(99, is_noisy=True) == ({"val"}, ["cat", "cat", "dog", "dog"])


@pytest.mark.parametrize("shape", ["corner", "frame"])
def test_a_sham_covers_the_cutouts_patches_and_has_little_of_the_cue(shape):
    patches = FRAME.copy() if shape == "frame" else np.zeros((GRID, GRID), bool)
    patches[:3, :3] = True
    donor = np.where(np.kron(patches, np.ones((4, 4)))[..., None], 255, 100).repeat(3, axis=2).astype(np.uint8)
    cutout, target = Cutout(donor, patches), np.zeros_like(donor)
    edited, *shams = (one.pasted_on(target) for one in (cutout, *cutout.shams(np.full_like(donor, 50))))
    assert ((edited == 255) == (donor == 255)).all()
    assert (shams[1][edited > 0] == 50).all()
    for sham in shams:
        assert (sham == 255).sum() <= 0.25 * (edited == 255).sum()


@pytest.mark.parametrize("darker_by", [100, 8])
def test_a_hair_is_pasted_without_the_skin_around_it(darker_by):
    donor, patches = np.full((64, 64, 3), 200, np.uint8), np.zeros((GRID, GRID), bool)
    donor[30], patches[6:10] = 200 - darker_by, True
    expected = (target := np.full_like(donor, 120)).copy()
    expected[30] = donor[30]
    np.testing.assert_array_equal(Cutout(donor, patches).pasted_on(target), expected)


@pytest.mark.parametrize("spares_masks", [True, False])
def test_skin_from_outside_the_masks_is_never_pasted_over_a_lesion(spares_masks):
    lesion, target = np.pad(np.ones((8, 8), bool), 12), np.zeros((32, 32, 3), np.uint8)
    site = SimpleNamespace(data=SimpleNamespace(mask=lambda *_: lesion))
    cue = Region(label="well", vector=np.ones(1), centre=np.zeros(1), spares_masks=spares_masks)
    editor = RegionEditor(cue, site, [Cutout(target + 200, np.ones((GRID, GRID), bool))], ResizeCrop(size=32))
    for edited in editor.versions(target, None, target + 100):
        assert ((edited[..., 0] == 0) == (lesion & spares_masks)).all()


def test_a_region_is_the_patches_near_the_best_and_never_the_whole_image():
    cosines = np.full((GRID, GRID), 0.1)
    cosines[4:8, 4:8] = 0.9
    expected = cosines > 0.5
    cosines[5, 5] = 0.1
    assert (patches_in(cosines.ravel()) == expected).all()
    assert patches_in(np.linspace(0.8, 0.9, GRID**2)).mean() == 0.5


@pytest.mark.parametrize(
    ("sites", "having", "lacking", "in_frame", "in_mask", "signs"),
    [
        (4, 1, 3, 0, 900, ["site"]),
        (4, 4, 0, 0, 900, []),  # a part of the class
        (4, 2, 1, 0, 900, []),  # a part that some styles show less
        (1, 1, 0, 0, 900, []),  # at the class's only site
        (4, 0, 4, 800, 50, ["frame", "mask"]),
    ],
)
def test_the_signs_that_a_pattern_is_no_part_of_its_class(sites, having, lacking, in_frame, in_mask, signs):
    links = Links.model_construct(sites=np.array([sites]), having=np.array([[having]]), lacking=np.array([[lacking]]))
    counts = {"patches": 1000, "in_frame": in_frame, "with_mask": 1000, "in_mask": in_mask}
    places = Places.model_construct(**{name: np.array([count]) for name, count in counts.items()})
    assert list(Presence.model_construct(links=links, places=places).signs(0, 0)) == signs


def test_a_concept_that_is_a_mark_names_it_and_a_mark_of_two_classes_stays_two():
    stamp, hair = np.eye(2)
    found = distinct([Pattern(stamp, 0), Pattern(stamp, 1), Pattern(stamp, 0, "cat/8"), Pattern(stamp), Pattern(hair)])
    assert [(one.label, one.concept) for one in found] == [(0, "cat/8"), (1, None), (None, None)]


def test_an_exact_pattern_marks_its_class_even_beside_a_mark_on_another():
    inside, outside = np.tile([0.97, 0.91, 0.8, 0.99], (20, 1)), np.tile([0.7, 0.7, 0.4, 0.9], (20, 1))
    assert mining.is_mark(inside, outside).tolist() == [True, False, False, False]


def test_erasure_from_the_sites_sums_is_leace_on_their_pooled_residuals():
    random = np.random.default_rng(0)
    labels, sites = random.integers(2, size=600), random.integers(3, size=600)
    presence = random.normal(size=(600, 2)) + labels[:, None] + sites[:, None]
    features = random.normal(size=(600, 6)) + np.hstack([presence, labels[:, None]]) @ random.normal(size=(3, 6))
    rows = np.hstack([features, presence])
    strata = [[rows[(sites == site) & (labels == label)] for label in range(3)] for site in range(3)]
    each = [erasure.Scatter.of(by_class, [features[:0]] * 2) for by_class in strata]
    matrix, offset = added(each[0], each).projection()

    residuals = rows - np.array([[own.mean(axis=0) for own in by_class[:2]] for by_class in strata])[sites, labels]
    own, cross = np.cov(features.T), residuals[:, :6].T @ residuals[:, 6:]
    whiten = np.linalg.inv(sqrtm(own + np.trace(own) / len(rows) * np.eye(6)))
    expected = np.eye(6) - np.linalg.inv(whiten) @ (whiten @ cross) @ np.linalg.pinv(whiten @ cross) @ whiten
    np.testing.assert_allclose(matrix, expected, atol=1e-8)
    np.testing.assert_allclose(matrix @ cross, 0, atol=1e-6)
    np.testing.assert_allclose((features @ matrix.T + offset).mean(axis=0), features.mean(axis=0))


def test_a_mark_is_erased_as_a_general_optimiser_would_erase_it():
    random = np.random.default_rng(0)
    features, changes, weight = random.normal(size=(200, 5)), random.normal(1, 0.2, (50, 5)), random.normal(size=5)
    matrix, _ = erasure.Scatter.of([np.hstack([features, np.zeros((200, 1))])], [changes]).projection()

    def cost(new):
        ridge = features.var(axis=0).sum() / len(features) * np.square(new - weight).sum()
        return (features @ (new - weight)).var() + ridge + erasure.STEADINESS * np.square(changes @ new).mean()

    best = minimize(cost, weight, constraints={"type": "eq", "fun": lambda new: changes.mean(axis=0) @ new}, tol=1e-12)
    np.testing.assert_allclose(weight @ matrix, best.x, atol=1e-5)


def test_the_heatmaps_share_counts_only_what_speaks_for_the_class():
    mask = np.arange(8)[:, None].repeat(8, axis=1) < 2
    assert share_inside(np.where(mask, 3.0, 1.0), mask) == pytest.approx(0.5)
    assert share_inside(np.where(mask, 1.0, -5.0), mask) == 1
    assert share_inside(-np.ones((2, 2)), mask) == 0.25


@pytest.mark.parametrize("value", [1, 255])
def test_a_mask_is_read_over_the_part_that_the_model_sees(tmp_path, value):
    write_classes(tmp_path, {"cat": 2, "dog": 2})
    pixels = np.zeros((32, 64), np.uint8)
    pixels[:, :24] = value  # the centre crop is from 16 to 48
    Image.fromarray(pixels).save(tmp_path / "outline.png")
    rows = [f"{name}/0-{number}.png,{name},outline.png" for name in ("cat", "dog") for number in range(2)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,mask", *rows]))
    columns = {"file": "file", "label": "label", "mask": "mask"}
    freeze(manifest := scan(DatasetSpec(path=tmp_path / "labels.csv", columns=columns)), tmp_path)
    mask = Dataset(tmp_path).mask(manifest.examples[0], ResizeCrop(size=32, resize=(32,)), 4)
    assert mask.tolist() == [[True, False, False, False]] * 4
