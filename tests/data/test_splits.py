"""No patient and no copy lies in two splits, and every class that can be tested is."""

import hashlib
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from skimage import data as photographs

from fedcore.analyses.census.tasks import CountImages
from fedcore.analyses.census.workflow import census_of
from fedcore.bus.messages import Assignment, EarlierSplits
from fedcore.data.copies import UnionFind
from fedcore.data.dataset import freeze
from fedcore.data.scanning import scan
from fedcore.local.sources import Sources
from fedcore.site.config import SiteSettings
from fedcore.site.data_seal import RunData
from fedcore.site.policy import SIMULATION_POLICY
from fedcore.spec.dataset import DatasetSpec
from tests.harness import experiment_of
from tests.pictures import write_noise
from tests.sites import site_at

PATIENTS, TAKES = 24, 4


@pytest.mark.parametrize(
    "place",
    [
        "{label}/patient_{patient}/{take}.png",
        "{label}/Subject{patient:03}_scan{take}.png",
        "{label}/{name}/visit{take}/1.png",
        "{label}/{patient}_{side}-{take}.png",
        "{label}/{patient:08}_{take:03}.png",
        "{label}/IMG{patient} ({take}).png",
    ],
)
def test_patients_are_inferred_from_the_paths(tmp_path, place):
    owners = {}
    for patient, take in np.ndindex(PATIENTS, TAKES):
        parts = {"name": f"x{patient**2}y", "side": ("left", "right")[take % 2], "label": "ab"[patient % 2]}
        owners[file := place.format(patient=patient, take=take, **parts)] = patient
        write_noise(tmp_path / file, TAKES * patient + take)
    examples = scan(tmp_path).examples
    assert (
        len({(owners[e.file], e.patient, e.split) for e in examples}) == len({e.patient for e in examples}) == PATIENTS
    )
    assert {e.patient for e in scan(DatasetSpec(path=tmp_path, patients="none")).examples} == {None}


def test_imagenets_names_are_not_patients(tmp_path):
    for synset, take in np.ndindex(PATIENTS, TAKES):
        write_noise(tmp_path / "ab"[synset % 2] / f"n{2103406 + synset:08}_{take}.png", TAKES * synset + take)
    assert {e.patient for e in scan(tmp_path).examples} == {None}


@pytest.mark.parametrize(
    "place", ["{label}/{label}_{n}.png", "{label}/{year}/{n}.png", "{label}/IMG_{n}.png", "{label}/{year}_{n}.png"]
)
def test_classes_and_years_in_the_paths_are_no_patients(tmp_path, place):
    for n in range(150):
        write_noise(tmp_path / place.format(label=n % 25, year=2015 + n % 7, n=n), n)
    assert {example.patient for example in scan(tmp_path).examples} == {None}


def texts(folder, header, rows):
    (table := folder / "a.csv").write_text("\n".join([header, *rows]))
    return scan(table)


@given(st.lists(st.integers(1, 25), min_size=2, max_size=5), st.integers(0, 999))
def test_every_class_at_every_site_has_its_share_of_each_split_that_it_can_fill(tmp_path_factory, sizes, seed):
    rows = [f"{seed} {site} {c} {n},{c},{site}" for site in "ab" for c, size in enumerate(sizes) for n in range(size)]
    found = Counter(
        (e.site, e.label, e.split) for e in texts(tmp_path_factory.mktemp("a"), "text,label,site", rows).examples
    )
    for site, (label, size) in ((site, pair) for site in "ab" for pair in enumerate(sizes)):
        train, test, val = (found[site, str(label), split] for split in ("train", "test", "val"))
        assert (train + test + val, train >= max(1, size // 2)) == (size, True)
        assert test >= (size > 1) * max(1, size // 10)
        assert val >= (size > 2) * max(1, size // 10)


def test_stratifying_parts_no_patient_and_keeps_the_given_splits(tmp_path):
    rows = [f"{n},{n // 2 % 8},{n // 4},{'test' if n < 4 else 'train'}" for n in range(48)]
    examples = texts(tmp_path, "text,label,patient,split", rows).examples
    assert len({(e.patient, e.split) for e in examples}) == 12
    assert sorted(e.row for e in examples if e.split == "test") == [0, 1, 2, 3]
    assert {(e.label, e.split) for e in examples} >= {(str(c), split) for c in range(8) for split in ("train", "val")}


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11))))
def test_unions_are_the_connected_components(pairs):
    unions = UnionFind()
    for pair in pairs:
        unions.join(*pair)
    edges = np.array(pairs, int).reshape(-1, 2).T
    _, components = connected_components(coo_array((np.ones(len(pairs)), edges), (12, 12)), directed=False)
    assert [unions.name_of(n) for n in range(12)] == [list(components).index(own) for own in components]


def tiles():
    """Different parts of real photographs, of which those of one photograph look alike."""
    for photo in photographs.astronaut(), photographs.retina()[300:1100, 300:1100], photographs.immunohistochemistry():
        side = len(photo) // 4
        for row, column in np.ndindex(4, 4):
            yield Image.fromarray(photo[row * side : (row + 1) * side, column * side : (column + 1) * side])


def test_resized_and_recompressed_copies_stay_with_their_originals_and_look_alikes_do_not(tmp_path):
    for n, tile in enumerate(tiles()):
        (folder := tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        tile.save(folder / f"{n}.png")
        tile.save(folder / f"{n}.jpg", quality=80)
        tile.resize((96, 96)).save(folder / f"{n}.webp", quality=90)
    homes = {(e.file.split(".")[0], e.unit, e.split) for e in scan(tmp_path).examples}
    assert len(homes) == len({unit for _, unit, _ in homes})  # no unit has two tiles, or two splits
    assert len(homes) <= 48 + 2  # of 96 copies. Compression may leave nothing of a smooth tile's detail.


def test_a_copy_of_a_test_image_is_dropped_from_training_with_all_of_its_patient(tmp_path):
    rows = ["file,label,patient,split"]
    for n, tile in enumerate(list(tiles())[:4]):
        tile.save(tmp_path / f"{n}.png")
        rows.append(f"{n}.png,{n % 2},{n // 2},train")
    Image.open(tmp_path / "0.png").resize((100, 100)).save(tmp_path / "again.jpg")
    (tmp_path / "a.csv").write_text("\n".join([*rows, "again.jpg,0,9,test"]))
    manifest = scan(tmp_path / "a.csv")
    assert sorted(example.file for example in manifest.examples) == ["2.png", "3.png", "again.jpg"]
    assert [(place, reason.split(" is also")[0]) for place, reason in manifest.skipped] == [
        ("line 2 (0.png)", "a copy of it"),
        ("line 3 (1.png)", "its patient"),
    ]
    freeze(manifest, tmp_path / "run")
    census = census_of({"a": CountImages().run(site_at(tmp_path / "run"))}, {}, experiment_of().spec)
    assert "2 of the examples were dropped from training" in census.warnings()[0]


def test_an_undo_keeps_its_runs_splits_though_new_files_would_move_them(tmp_path):
    rows = [f"{n},{n % 8},{n // 2}" for n in range(200)]
    settings = SiteSettings(
        name="a", datasets={"d": tmp_path / "a.csv"}, state=tmp_path, cache=tmp_path, policy=SIMULATION_POLICY
    )

    def places(run, count, **earlier):
        texts(tmp_path, "text,label,patient", rows[:count])
        asked = Assignment.model_construct(run=run, dataset="d", classes=None, **earlier)
        data, _ = RunData(settings, "").open(asked, tmp_path / run, lambda done, total: None)
        return {example.row: example.split for example in data.manifest.examples}

    first = places("first", 31)
    assert not first.items() <= places("unrelated", 200).items()
    undo = places("undo", 200, earlier_splits=EarlierSplits(run="first", by_hash_alone=False))
    assert (first.items() <= undo.items(), undo[31], len(undo)) == (True, first[30], 200)


def test_the_splits_of_a_run_of_the_release_are_by_the_files_hashes_alone(tmp_path):
    for patient, take in np.ndindex(6, 3):
        write_noise(tmp_path / "ab"[patient % 2] / f"patient_{patient}" / f"{take}.png", 3 * patient + take)
    (file := tmp_path / ".sources").write_text(
        json.dumps({"format": 1, "paths": {"a": str(tmp_path)}, "sharding": None})
    )
    file.write_text(Sources.load(file).as_json())  # as an undo of that run stores it
    for example in Sources.load(file).scan(experiment_of().spec, lambda name: lambda done, total: None)["a"].examples:
        draw = int(hashlib.sha256(f"split:{example.digest}".encode()).hexdigest()[:16], 16) / 2**64
        assert (example.split, example.patient) == ("test" if draw < 0.15 else "val" if draw >= 0.85 else "train", None)
