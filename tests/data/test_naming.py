from itertools import permutations

import pytest

from fedcore.analyses.census.tasks import Holdings
from fedcore.analyses.census.workflow import census_of
from fedcore.data.class_names import class_key
from fedcore.data.scanning import scan
from fedcore.protocol.site import Introduction
from fedcore.spec.dataset import DatasetSpec
from tests.harness import experiment_of
from tests.pictures import write_classes

NEW = Introduction(version="", fingerprint=None, declines={}, keeps_results=False)


def census(held, **spec):
    counted = {
        site: Holdings(
            images={"train": dict.fromkeys(names, 1)},
            empty_classes=[],
            skipped=0,
            other_classes=[],
            introduction=NEW,
        )
        for site, names in held.items()
    }
    return census_of(counted, {}, experiment_of(**spec).spec)


@pytest.mark.parametrize(
    "names",
    [
        ("Golf Ball", "golf_ball", "GolfBall", " golf\xa0 ball", "golf ball\u200b"),
        ("caf\xe9", "CAFE\u0301", "\uff43af\xe9"),
        ("Stra\xdfe", "STRASSE"),
        ("1", "1.0", "1,00"),
    ],
)
def test_names_that_differ_by_case_spacing_or_form_are_one(names):
    assert len(set(map(class_key, names))) == 1


@pytest.mark.parametrize(
    "names", [("A", "a"), ("ER+", "ER-", "ER"), ("1_10", "11_0", "110"), ("1.5", "15"), ("_", " ")]
)
def test_names_that_differ_otherwise_stay_apart(names):
    assert len(set(map(class_key, names))) == len(names)


def test_sites_take_the_usual_spelling_in_whatever_order_they_come():
    held = {"a": ["Cat", "Big Dog"], "b": ["Cat", "big_dog"], "c": ["CAT"]}
    for order in permutations(held):
        found = census({site: held[site] for site in order})
        assert (found.classes, found.sites["c"].images, found.warnings()) == (
            ["Cat", "big_dog"],
            {"train": {"Cat": 1}},
            [],
        )
    assert census(held, classes=["cat", "big dog"]).classes == ["big dog", "cat"]


def test_a_near_miss_is_warned_of_unless_some_site_has_both():
    held = {
        "oslo": ["cataract", "normal", "abnormal", "grade 1"],
        "riga": ["cataract"],
        "tartu": ["catarakt", "grade 2"],
    }
    (warning,) = census(held).warnings()
    assert warning.startswith('"catarakt" at tartu and "cataract" at oslo, riga count as two classes.')
    assert 'classes: {"catarakt": "cataract"}' in warning


def test_a_sites_mapping_renames_joins_and_parts_classes(tmp_path):
    write_classes(tmp_path, {"Katze": 1, "kitten": 1, "Polish": 1, "polish": 1}, size=4)
    spec = DatasetSpec(path=tmp_path, classes={"katze": "cat", "kitten": "cat", "polish": "wax", "hund": "dog"})
    manifest = scan(spec)
    assert sorted(example.label for example in manifest.examples) == ["Polish", "cat", "cat", "wax"]
    assert manifest.warnings[0].startswith('"classes" renames hund, which the data does not have')
    assert len(scan(spec, ["CAT"]).examples) == 2
