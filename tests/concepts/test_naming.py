import numpy as np
import pytest
from PIL import Image, ImageDraw

from fedcore.analyses.concepts.appearance import Appearance
from fedcore.analyses.concepts.naming import WordSimilarities, medical_namings, namings_of
from fedcore.analyses.concepts.vocabularies import everyday_words, kinds_of_images, medical_vocabularies

SIDE = 200
Y, X = (np.mgrid[:SIDE, :SIDE] + 0.5) * 2 / SIDE - 1
RETINA, DISC = np.hypot(X, Y) < 1, np.hypot(X - 0.5, Y) < 0.15
EYE = np.select([DISC[..., None], RETINA[..., None]], [(255, 230, 130), (150, 75, 30)]).astype(np.uint8)
FUNDUS, SKIN = kinds_of_images()["retinal fundus"], kinds_of_images()["skin lesion under a dermatoscope"]


def test_a_word_near_everything_loses_a_box_makes_no_object_and_an_unseen_concept_has_no_name():
    means = np.array([[0.10, 0.09, 0.01, 0.2], [0.10, 0.01, 0.09, 0.0], [0, 0, 0, 0]])  # the last column is the class
    sums = means * [[2], [5], [0]]
    total = WordSimilarities(cut_out=sums, in_context=sums + np.array([0, 0, 0, 9]), segments=np.array([2, 5, 0]))
    wheel, sky, unseen = namings_of(total, np.zeros(3, int), ["shadow", "wheel", "sky"])
    assert ([word for word, _ in wheel.words], wheel.kind) == (["wheel", "shadow", "sky"], "object")
    assert (sky.name, sky.kind, unseen) == ("sky", "context", None)


def test_a_concept_whose_two_views_disagree_gets_no_name():
    views = {"cut_out": np.array([[0.2, 0.1, 0]]), "in_context": np.array([[0.1, 0.15, 0]])}
    (naming,) = namings_of(WordSimilarities(**views, segments=np.ones(1, int)), np.zeros(1, int), ["helmet", "wheel"])
    assert (naming.name, naming.words) == (None, [])


def test_the_built_in_vocabularies_have_plain_words_once_each_and_bounds_on_what_is_measured():
    words = everyday_words()
    assert len(set(words)) == len(words) > 100
    assert all(word and word == word.strip() and "#" not in word for word in words)
    for term in (term for vocabulary in medical_vocabularies() for term in vocabulary.terms.values()):
        assert all(name in Appearance._fields and low < high for name, (low, high) in term.bounds.items())


def test_a_discs_appearance_is_that_of_its_geometry():
    found = Appearance.of(EYE, DISC)
    expected = {"area": np.pi * 0.15**2 / 4, "rim": 0.5, "side": 0.5, "down": 0, "spread": 1, "contrast": 120 / 255}
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, abs=0.005)
    assert found.corner == pytest.approx(4 * 0.15 / (3 * np.pi), abs=0.005)  # the centroid of a half disc


def test_a_description_has_the_size_colour_and_place_and_no_colour_that_is_only_a_mean():
    described = [Appearance.of(EYE, mask).in_words() for mask in (DISC, ~RETINA, np.hypot(X, Y) < 0.34, Y > 0.9)]
    assert described[:3] == ["a tiny yellow area", "a black area in a corner", "a small brown area near the centre"]
    assert described[3].endswith("area at the bottom")
    both = [Appearance.of(np.asarray(Image.new("RGB", (SIDE, SIDE), name)), DISC) for name in ("red", "cyan")]
    assert Appearance(*np.mean(both, axis=0)).in_words() == "a tiny area"


@pytest.mark.parametrize(
    ("mask", "nearest", "name"),
    [
        (DISC, "retina", "optic disc"),
        (~RETINA, "optic disc", "black background"),
        (RETINA & (np.abs(Y) > 0.6), "blood vessels", "blood vessels"),
        (RETINA & (np.abs(Y) > 0.6), "macula", None),
    ],
)
def test_a_medical_term_must_fit_what_is_measured_however_near_the_model_finds_it(mask, nearest, name):
    cosines = 0.1 * (np.array([list(FUNDUS.terms)]) == nearest)
    total = WordSimilarities(cut_out=cosines, in_context=cosines, segments=np.ones(1, int))
    assert medical_namings(total, [Appearance.of(EYE, mask)], FUNDUS)[0].name == name


@pytest.mark.parametrize("side", [200, 384])
@pytest.mark.parametrize(("mark", "name"), [("line", "hair"), ("ellipse", "surrounding skin")])
def test_skin_is_called_hair_if_it_has_dark_lines_and_not_for_dark_spots(side, mark, name):
    pen = ImageDraw.Draw(image := Image.new("RGB", (side, side), (220, 160, 150)))
    for x in np.linspace(0, side, 8):
        if mark == "line":
            pen.line((x, 0, side - x / 2, side), (120, 70, 50), width=side // 150)
        else:
            pen.ellipse((x, 0.05 * side, x + side / 100, 0.06 * side), (120, 70, 50))
    outside = np.hypot(*np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]) > 0.8
    cosines = np.zeros((1, len(SKIN.terms)))
    total = WordSimilarities(cut_out=cosines, in_context=cosines, segments=np.ones(1, int))
    (naming,) = medical_namings(total, [Appearance.of(np.asarray(image), outside)], SKIN)
    assert [word for word, _ in naming.words] == [name]
