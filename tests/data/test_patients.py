import numpy as np
import pytest

from fedcore.data.scanning import scan
from fedcore.data.shards import Sharding
from fedcore.spec.dataset import DatasetSpec
from tests.pictures import dicom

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
    hands = Sharding.parse("dirichlet:0.5").deal(manifest, 3, seed=1)
    return {(owners[e.file], site, e.split) for site, hand in enumerate(hands) for e in hand.examples}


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
