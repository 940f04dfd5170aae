"""Several labels, ordered classes and numbers: how sites read them, agree on them, and withhold the small ones."""

import numpy as np
import pytest

from fedcore.analyses.census.classes import agree_on_classes, agree_on_task
from fedcore.bus.messages import Fold
from fedcore.core.errors import DataError, InputError
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.folds import in_fold
from fedcore.data.manifest import Example, Manifest, Origin
from fedcore.data.scanning import scan
from fedcore.data.small_groups import without_groups_below
from fedcore.data.targets import number_in
from fedcore.spec.dataset import Columns, DatasetSpec
from tests.harness import experiment_of
from tests.pictures import write_noise


def table_of(folder, cells, **columns):
    for number in range(len(cells)):
        write_noise(folder / f"{number}.png", number)
    (folder / "labels.csv").write_text("\n".join(["file,y", *(f"{n}.png,{cell}" for n, cell in enumerate(cells))]))
    return DatasetSpec(path=folder / "labels.csv", columns=Columns(**columns))


def manifest_of(labels, task="multilabel", per_patient=1):
    examples = [
        Example(str(n), None, one, str(n), "test", patient=f"p{n // per_patient}") for n, one in enumerate(labels)
    ]
    return Manifest(origins=[Origin("")], examples=examples, task=task)


def test_the_task_turns_numbered_classes_into_a_value_and_a_value_into_grades(tmp_path):
    as_values = scan(table_of(tmp_path, ["10", "2", "2.0"], label="y"), task="regression")
    assert (as_values.task, sorted(one.value for one in as_values.examples)) == ("regression", [2, 2, 10])
    as_grades = scan(table_of(tmp_path, ["0.0", "0.3", "0.30"], value="y"), task="ordinal")
    assert (as_grades.task, sorted(one.label for one in as_grades.examples)) == ("multiclass", ["0", "0.3", "0.3"])


@pytest.mark.parametrize(
    ("cells", "task", "cause"),
    [(["1", "mild"], "regression", '"mild", which is no number'), (["a|b", "a"], "ordinal", "any number of labels")],
)
def test_labels_that_cannot_serve_the_task_are_refused(tmp_path, cells, task, cause):
    with pytest.raises(DataError, match=cause):
        scan(table_of(tmp_path, cells, label="y"), task=task)


@pytest.mark.parametrize(
    "cell", ["1,234,567.5", "1.234.567,5", "1\u00a0234\u00a0567,5", "1'234'567.5", "1234567\uff0e5"]
)
def test_a_value_may_have_its_thousands_marked(cell):
    assert number_in(cell) == 1234567.5
    assert (number_in("1.234"), number_in("1,234"), number_in("1.234.5")) == (1.234, None, None)


@pytest.mark.parametrize("cell", ["10²", "2₁", "1½", "1①"])
def test_a_power_or_a_fraction_is_not_read_as_more_digits(cell):
    assert number_in(cell) is None


def test_an_npz_may_give_its_images_several_labels_or_none(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8), np.uint8)
    np.savez(tmp_path / "chest.npz", images=images, labels=np.array([[1, 1], [0, 0], [0, 1]]))
    (tmp_path / "classes.txt").write_text("mass\neffusion")
    manifest = scan(tmp_path / "chest.npz")
    assert (manifest.task, {e.row: e.label for e in manifest.examples}) == (
        "multilabel",
        {0: "effusion|mass", 1: "", 2: "effusion"},
    )


@pytest.mark.parametrize(
    ("ordered", "given"),
    [
        (["-1", "0.5", "2", "10"], None),
        (["grade 2", "grade 10"], None),
        (["none", "mild", "severe"], ["none", "mild", "severe"]),
    ],
)
def test_grades_are_ordered_by_their_numbers_or_as_the_experiment_lists_them(ordered, given):
    assert agree_on_classes([set(ordered)], experiment_of(classes=given).spec, "ordinal") == ordered


def test_sites_that_do_not_agree_are_told_so():
    spec = experiment_of().spec
    with pytest.raises(InputError, match="do not give their order"):
        agree_on_classes([{"mild", "severe"}], spec, "ordinal")
    with pytest.raises(InputError, match="different names: age, weight"):
        agree_on_classes([{"age"}, {"weight"}], spec, "regression")
    with pytest.raises(InputError, match="at a has a number to predict, and that at b has classes"):
        agree_on_task({"a": "regression", "b": "multiclass"}, None)
    assert agree_on_task({"a": "multiclass", "b": "multilabel"}, None) == "multilabel"


def test_an_example_keeps_those_of_its_labels_that_the_run_has_and_is_sampled_for_one(tmp_path):
    freeze(manifest_of(["a|b", "b|c", "c", ""] * 10), tmp_path)
    data = Dataset(tmp_path)
    assert [one.label for one in data.examples("test", classes=["b", "a"])[:4]] == ["a|b", "b", "", ""]
    assert len(data.having("b", "test")) == 20
    sampled = [one.file for own in data.by_class(["a", "b", "c"], "test") for one in own]
    assert sorted(map(int, sampled)) == [number for number in range(40) if number % 4 < 3]


def test_withholding_a_rare_label_also_withholds_the_label_that_it_leaves_too_small():
    kept = without_groups_below(manifest_of(["a|rare", "a", "a", *["b"] * 3, *[""] * 3]), 3)
    assert sorted(one.label for one in kept.withheld) == ["a", "a", "a|rare"]
    alone = without_groups_below(manifest_of(["a|b"] * 3 + ["a"] * 3 + ["b"]), 3)
    assert [one.label for one in alone.withheld] == ["b"]  # the only patient who lacks a


def test_every_patient_is_tested_in_exactly_one_fold_and_never_lies_in_two_splits():
    whole = manifest_of(["a", "b"] * 150, "multiclass", per_patient=3)
    folds = [in_fold(whole, Fold(number=number, of=4), 1).examples for number in range(1, 5)]
    assert sorted(int(one.file) for fold in folds for one in fold if one.split == "test") == list(range(300))
    for fold in folds:
        assert len({(one.patient, one.split) for one in fold}) == 100
        assert {one.split for one in fold} == {"train", "val", "test"}
