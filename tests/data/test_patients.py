from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.data.dataset import freeze
from fedcore.data.manifest import Example, Manifest
from fedcore.data.partition import Sharding
from fedcore.data.patients import examples_sure_to_span, sample
from fedcore.data.scanning import scan
from fedcore.data.small_groups import without_groups_below
from fedcore.spec.dataset import DatasetSpec
from tests.pictures import dicom
from tests.sites import site_at

PATIENTS, EACH = 60, 3


def write_scans(folder, named=lambda patient: None):
    """A patient's scans are not all of one class. Gives each file's patient."""
    random, owners = np.random.default_rng(0), {}
    for patient, visit in np.ndindex(PATIENTS, EACH):
        (path := folder / random.choice(["ill", "well"]) / f"{patient}_{visit}.dcm").parent.mkdir(exist_ok=True)
        path.write_bytes(dicom(random.integers(0, 256, (4, 4), np.uint8), PatientID=named(patient)))
        owners[str(path.relative_to(folder))] = patient
    return owners


def homes(manifest, owners):
    shards = Sharding.parse("dirichlet:0.5").partition(manifest, 3, seed=1)
    return {(owners[e.file], site, e.split) for site, shard in enumerate(shards) for e in shard.examples}


@pytest.mark.parametrize("named_by", ["dicom", "pattern", "column"])
def test_a_patient_is_in_one_split_and_at_one_site(tmp_path, named_by):
    owners = write_scans(tmp_path, str if named_by == "dicom" else lambda patient: None)
    spec = DatasetSpec(path=tmp_path, patients=r"(\d+)_\d" if named_by == "pattern" else None)
    if named_by == "column":
        rows = (
            f"{file},{file.split('/')[0]},{'P' if '_1' in file else ' p'}{patient}" for file, patient in owners.items()
        )
        (tmp_path / "a.csv").write_text("\n".join(["file,label,Patient ID", *rows]))
        spec = DatasetSpec(path=tmp_path / "a.csv")
    manifest = scan(spec)
    assert (len(manifest.examples), len(found := homes(manifest, owners))) == (PATIENTS * EACH, PATIENTS)
    assert len({home[1] for home in found}) == len({home[2] for home in found}) == 3
    assert len(homes(scan(spec.model_copy(update={"patients": "none"})), owners)) > 1.5 * PATIENTS


def test_one_name_for_everyone_is_ignored_with_a_warning(tmp_path):
    write_scans(tmp_path, lambda patient: "Anonymous")
    manifest = scan(tmp_path)
    assert {example.split for example in manifest.examples} == {"train", "val", "test"}
    assert "all name the same patient" in manifest.warnings[0]


def test_given_splits_that_part_a_patient_keep_only_the_held_out_examples(tmp_path):
    rows = ["text,label,split,patient", "a,x,train,1", "b,x,test,1", "c,x,val,1", "d,x,train,2", "e,x,val,"]
    (table := tmp_path / "a.csv").write_text("\n".join(rows))
    manifest = scan(table)
    assert sorted((example.row, example.split) for example in manifest.examples) == [
        (1, "test"),
        (3, "train"),
        (4, "val"),
    ]
    assert [(line, why[:27]) for line, why in manifest.skipped] == [
        (f"line {n}", "its patient is also in test") for n in (2, 4)
    ]
    assert manifest.warnings == ["1 of 5 examples name no patient. Each is taken for a patient of its own."]


@pytest.mark.parametrize(
    ("own", "warnings"), [(12, []), (30, ["One patient has 30 of the 100 examples. Does that name stand in for many?"])]
)
def test_a_patients_share_is_of_the_examples_however_many_labels_they_have(tmp_path, own, warnings):
    rows = [f"text {n},{'a|b' if n >= 94 else '[]'},{max(n, own - 1)}" for n in range(100)]
    (table := tmp_path / "a.csv").write_text("\n".join(["text,label,patient", *rows]))
    assert scan(table).warnings == warnings


def examples_of(patients, label="ill", digests=None):
    digests = digests or [f"{label}{n}" for n in range(len(patients))]
    return [Example("f", None, label, digest, "train", 0, who) for who, digest in zip(patients, digests, strict=True)]


def test_a_class_needs_enough_patients_however_many_images_they_have():
    examples = [
        *examples_of("a" * 10, "one patient"),
        *examples_of("abc", "three patients"),
        *examples_of([None] * 3, "three unnamed images"),
        *examples_of("abc", "one image under three names", ["x"] * 3),
    ]
    kept = without_groups_below(Manifest(origins=[], examples=examples), 3)
    assert ({e.label for e in kept.examples}, len(kept.skipped)) == ({"three patients", "three unnamed images"}, 13)


def test_a_concepts_folder_needs_enough_patients_too(tmp_path):
    write_scans(tmp_path, str)
    for folder, patients in {"one": "aaaa", "three": "abca"}.items():
        (tmp_path / "_concepts" / folder).mkdir(parents=True)
        for number, patient in enumerate(patients):
            content = dicom(np.full((4, 4), number, np.uint8), PatientID=patient)
            (tmp_path / "_concepts" / folder / f"{number}.dcm").write_bytes(content)
    assert {e.label for e in without_groups_below(scan(tmp_path), 3).concept_examples} == {"three"}


@given(st.text("abcde", max_size=20), st.integers(2, 4))
def test_samples_and_the_differences_between_them_have_enough_patients(patients, least):
    examples = examples_of(patients)
    sizes = sorted({len(sample(examples, size, least)) for size in range(1, 22)})
    if len(set(patients)) < least:
        assert sizes == [0]
    else:
        assert sizes[-1] == len(patients)
        assert all(len(set(patients[start:stop])) >= least for start, stop in combinations([0, *sizes], 2))


def test_a_small_sample_is_raised_to_enough_patients_and_a_larger_one_keeps_its_limit():
    examples = examples_of("aaabac" + "def" + "ghi")
    assert [len(sample(examples, size, 3)) for size in (1, 8, 9, 100)] == [6, 6, 9, 12]
    assert sample(examples, 2, 1) == examples[:2]


@given(st.text("abcd", min_size=1, max_size=8), st.integers(1, 3))
def test_so_many_examples_are_sure_to_span_enough_patients_and_fewer_are_not(patients, least):
    count = examples_sure_to_span(examples_of(patients), least)
    assert all(len(set(some)) >= least for some in combinations(patients, count))
    assert count == least or any(len(set(some)) < least for some in combinations(patients, count - 1))


def test_a_plugin_that_counts_examples_is_held_to_enough_patients(tmp_path):
    freeze(Manifest(origins=[], examples=examples_of("a" * 10 + "bbcd")), tmp_path)
    site = replace(site_at(tmp_path), least_patients=3)
    assert (site.least_group, site.is_enough(np.arange(12)), site.is_enough(np.arange(13))) == (13, False, True)
