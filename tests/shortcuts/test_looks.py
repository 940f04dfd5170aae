"""Looks as edits, how a site nominates its own, and how often the test of flips errs."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from fedcore.analyses.confounding.statistics import ClassShares, Looks
from fedcore.analyses.edits import LookEditor
from fedcore.analyses.shortcuts.class_looks import GapSums, gaps_at_a_site, odd_looks
from fedcore.analyses.shortcuts.intervention import Flips, Trial
from fedcore.analyses.shortcuts.looks import Nomination, enriched, look_of, merged
from fedcore.data import appearance
from fedcore.data.looks import Look, SiteLook
from fedcore.data.manifest import Example
from fedcore.protocol.sums import added
from tests.sites import model_of

PINK = Look(shift=(0.12, -0.04, 0.02), contrast=-0.3, detail=0)


def textures(count, seed=0):
    noise = np.random.default_rng(seed).normal(size=(count, 32, 32, 3))
    return (120 + 90 * ndimage.gaussian_filter(noise, (0, 1, 1, 0))).clip(0, 255).astype(np.uint8)


def statistics_of(images):
    return np.array([appearance.of_image(image) for image in images])


def test_a_look_is_recovered_from_the_statistics_of_the_images_that_have_it():
    plain = textures(20)
    found = Look.between(statistics_of(map(PINK.applied, plain)).mean(axis=0), statistics_of(plain).mean(axis=0))
    assert [*found.shift, found.contrast, found.detail] == pytest.approx([0.12, -0.04, 0.02, -0.3, 0], abs=0.01)
    assert np.abs(PINK.applied(PINK.applied(plain[0]), -1).astype(int) - plain[0]).max() <= 1


@pytest.mark.parametrize("blur", [0.6, 1.5])
def test_a_blurring_camera_gives_a_look_that_blurs_as_much(blur):
    plain = textures(20)
    blurred = statistics_of(ndimage.gaussian_filter(plain, (0, blur, blur, 0))).mean(axis=0)
    look = Look.between(blurred, statistics_of(plain).mean(axis=0))
    sharpness = appearance.OF_IMAGES.index("sharpness")
    assert statistics_of(map(look.applied, plain))[:, sharpness].mean() == pytest.approx(blurred[sharpness], rel=0.15)


@pytest.mark.parametrize("gain", [0.3, 0.8, 2])
def test_a_look_changes_the_sharpness_by_its_gain_and_leaves_a_flat_image_alone(gain):
    look, image = Look(shift=(0, 0, 0), contrast=0, detail=np.log(gain)), textures(1)[0]
    before, after = (appearance.sharpness_of(one.mean(axis=2)) for one in (image, look.applied(image)))
    assert after / before == pytest.approx(gain, rel=0.1)
    assert (look.applied(np.full_like(image, 90)) == 90).all()


def test_a_sham_is_as_large_as_its_look_and_has_none_of_it():
    for sham in PINK.shams():
        assert np.dot(sham.shift, PINK.shift) == pytest.approx(0, abs=1e-12)
        assert (np.linalg.norm(sham.shift), sham.contrast) == (pytest.approx(np.linalg.norm(PINK.shift)), 0.3)


@pytest.mark.parametrize(("is_of_class", "other"), [(False, ("b", "ill")), (True, ("a", "well"))])
def test_after_random_edits_the_look_no_longer_shows_the_site_or_the_class(is_of_class, other):
    def edited(images, name, label):
        data = SimpleNamespace(manifest=SimpleNamespace(task="multiclass"))
        editor = LookEditor(cue, SimpleNamespace(name=name, data=data, random=random))
        return statistics_of(editor.randomised(image, SimpleNamespace(label=label)) for image in images)

    cue, random = SiteLook(sites=["a"], label="ill", look=PINK, is_of_class=is_of_class), np.random.default_rng(0)
    at_a, at_b = edited(map(PINK.applied, textures(400)), "a", "ill"), edited(textures(400), *other)
    redness = appearance.OF_IMAGES.index("redness")
    quartiles = [np.quantile(found[:, redness], [0.25, 0.5, 0.75]) for found in (at_a, at_b)]
    assert quartiles[0] == pytest.approx(quartiles[1], abs=0.03)  # the look itself is 0.16


def test_a_look_is_measured_within_a_class_so_that_the_classes_own_colour_is_not_in_it():
    def site(healthy, ill, tint):
        redness = np.eye(7)[appearance.OF_IMAGES.index("redness")]
        return Looks.of(
            [np.tile(0.5 + (tint + 0.3 * label) * redness, (n, 1)) for label, n in enumerate([healthy, ill])]
        )

    def red_less_green(own, others):
        look, is_controlled = look_of(own, others, label=1)
        return pytest.approx(look.shift[0] - look.shift[1], abs=1e-9), is_controlled

    assert red_less_green(site(10, 90, 0.1), site(90, 20, 0)) == (0.1, True)
    assert red_less_green(site(30, 70, 0.1), site(90, 0, 0)) == (0.1, True)  # from the class that they share
    assert red_less_green(site(0, 90, 0.1), site(90, 0, 0)) == (0.4, False)
    assert look_of(site(0, 5, 0.1), site(90, 0, 0), label=1) is None


@pytest.mark.parametrize("tinted", [[], [2], [0, 3]])
def test_a_tint_on_one_class_is_named_at_its_sites_whatever_the_cameras_and_the_classes_own_colours(tinted):
    random, redness, exact = np.random.default_rng(0), np.eye(7)[appearance.OF_IMAGES.index("redness")], []
    for _ in range(40):
        cameras, classes = random.normal(0, 0.05, 4), random.normal(0, 0.02, 3)
        reds = cameras[:, None] + classes + 0.15 * np.outer(np.isin(range(4), tinted), [0, 1, 0])
        sites = [[random.normal(0.5, 0.04, (40, 7)) + red * redness for red in own] for own in reds]
        gaps = [gaps_at_a_site(own, added(Looks.of(own), map(Looks.of, sites)), 3) for own in sites]
        total = added(GapSums.of({}, 3), (GapSums.of(own, 3) for own in gaps))
        named = [(site, label) for site, own in enumerate(gaps) for label, _, _ in odd_looks(own, total)]
        exact.append(named == [(site, 1) for site in tinted])
    assert np.mean(exact) >= 0.95


def test_the_same_look_at_two_sites_is_one_candidate():
    def offered(label, *shift):
        return Nomination(label=label, look=Look(shift=shift, contrast=0, detail=0), is_controlled=True)

    offers = [
        offered(0, 0.1, 0, -0.1),
        offered(0, -0.1, 0, 0.1),
        offered(1, 0.1, 0, -0.1),
        offered(0, 0.06, 0.02, -0.1),
    ]
    found = merged(list(zip("abcd", offers, strict=True)), ["ill", "well"])
    assert [(one.cue.label, one.sites) for one in found] == [("ill", ["a", "d"]), ("ill", ["b"]), ("well", ["c"])]
    assert found[0].cue.look.shift == pytest.approx((0.08, 0.01, -0.1))


def test_sites_with_one_case_mix_seldom_nominate_anything():
    random = np.random.default_rng(0)

    def nominated(first_shares):
        sites = [ClassShares.of(np.eye(3, dtype=bool)[random.choice(3, 80, p=p)]) for p in (first_shares, *[None] * 3)]
        return [label for label, _ in enriched(sites[0], added(sites[0], sites))]

    assert np.mean([bool(nominated(None)) for _ in range(300)]) <= 0.02
    assert nominated([0.1, 0.8, 0.1]) == [1]


@pytest.mark.parametrize(
    ("by_look", "patients", "verdicts"), [(0.2, 60, {"untested", "not found"}), (0.6, 60, {"found"})]
)
def test_flips_are_found_only_beyond_the_shams(by_look, patients, verdicts):
    """Each patient's five images flip together, and a sham flips a fifth of the patients."""
    random, whose, found = np.random.default_rng(0), np.arange(patients).repeat(5), []
    for _ in range(300):
        edited, shams = random.random(patients) < by_look, random.binomial(2, 0.2, patients)
        found.append(Flips.of(1 * edited[whose], shams[whose], whose))
    assert np.mean([flips.verdict(candidates=1) in verdicts for flips in found]) >= 0.97
    assert 0.92 <= np.mean([flips.estimate().low <= by_look - 0.2 <= flips.estimate().high for flips in found]) <= 0.99


@pytest.mark.parametrize(("patients", "verdict"), [(5, "untested"), (12, "untested"), (40, "not found")])
def test_no_flip_clears_a_candidate_only_among_enough_patients(patients, verdict):
    none = np.zeros(patients, np.int64)
    assert Flips.of(none, none, np.arange(patients)).verdict(candidates=1) == verdict


def test_a_model_that_any_edit_sways_is_not_cleared():
    every = np.ones(100, np.int64)
    assert Flips.of(every, 2 * every, np.arange(100)).verdict(candidates=1) == "untested"


@pytest.mark.parametrize("error", [0, 0.05, 30])
def test_flips_are_those_of_float32_however_mixed_precision_rounds(error):
    """An image's logits are its pixels. Only the images that the error could turn are worked out again."""
    random, recomputed = np.random.default_rng(0), []
    images, card = random.normal(size=(500, 3)), model_of(classes="abc").card
    network = SimpleNamespace(
        card=card,
        logits=lambda some: recomputed.append(len(some)) or some.copy(),
        rough_logits=lambda some: some + random.uniform(-error, error, some.shape),
    )
    examples = [Example(f"{row}.png", None, "a", f"{row:x}", "val") for row in range(len(images))]
    trial = Trial(network, 1, examples, images, np.empty(0))
    assert (trial.is_called(images) == (images.argmax(axis=1) == 1)).all()
    assert (recomputed[-1] < len(images) / 5) == (error < 1)
