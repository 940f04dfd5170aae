import json
import shutil

import pytest
from PIL import Image

from fedcore.spec.loading import load_experiment
from tests.commands import SMALL, fedcore, write_experiment
from tests.pictures import write_classes


def test_data_check_lists_counts_and_skipped_files(tmp_path):
    write_classes(tmp_path, {"cat": 3, "dog": 3, "owl": 0})
    (tmp_path / "dog/bad.jpg").touch()
    found = json.loads(fedcore("data", "check", tmp_path, "--json").stdout)
    assert found["classes"] == {"cat": 3, "dog": 3, "owl": 0}
    assert found["skipped"] == [{"file": "dog/bad.jpg", "reason": "the file is empty"}]
    assert (found["duplicates"], found["conflicts"]) == ([], [])
    assert found["warnings"] == ['The folder "owl" holds no usable images.']


def test_data_check_finds_copies_in_any_format_conflicts_slips_and_imbalance(tmp_path):
    write_classes(tmp_path / "train", {"cat": 20, "dog": 20, "dogs": 2})
    write_classes(tmp_path / "val", {"cat": 1, "dog": 1}, seed=1)
    write_classes(tmp_path / "test", {"cat": 1, "dog": 1}, seed=2)
    Image.open(tmp_path / "train/cat/0-0.png").save(tmp_path / "test/cat/again.bmp")
    shutil.copy(tmp_path / "train/cat/0-1.png", tmp_path / "train/dog/cat.png")
    found = json.loads(fedcore("data", "check", tmp_path, "--json").stdout)
    assert [[(one["file"], one["split"]) for one in copies] for copies in found["duplicates"]] == [
        [("test/cat/again.bmp", "test"), ("train/cat/0-0.png", "train")]
    ]
    assert [[one["label"] for one in copies] for copies in found["conflicts"]] == [["cat", "dog"]]
    assert (found["imbalance"], found["splits"]["cat"]) == (23 / 2, {"train": 19, "val": 1, "test": 2})
    words = fedcore("data", "check", tmp_path).stdout
    for part in ["again.bmp (test), train/cat/0-0.png (train)", 'Is "dogs" (2) a slip for "dog" (23)?', "are uneven"]:
        assert part in words


@pytest.mark.parametrize(
    ("size", "counts", "expected"),
    [(28, (4, 4), ("small_cnn", 28, False, False)), (170, (10, 2), ("resnet18", 160, True, True))],
)
def test_init_fits_the_images_and_overwrites_nothing(tmp_path, size, counts, expected):
    write_classes(tmp_path / "\xd6 Eyes: 2026", dict(zip(["cat", "dog"], counts, strict=True)), size)
    fedcore("init", "\xd6 Eyes: 2026", cwd=tmp_path)
    spec = (experiment := load_experiment(tmp_path / "experiment.yaml")).spec
    assert (spec.model.name, spec.model.image_size, spec.train.class_weights, bool(spec.concepts)) == expected
    assert experiment.metadata.name == "o-eyes-2026"
    assert "experiment.yaml exists" in fedcore("init", ".", cwd=tmp_path, status=2).stderr


def test_init_gives_texts_a_model_that_reads_them(tmp_path):
    (tmp_path / "null.csv").write_text("text,label\ngood,a\nbad,b\n")
    fedcore("init", "null.csv", "--out", "a.yaml", cwd=tmp_path)
    spec = load_experiment(tmp_path / "a.yaml").spec
    assert (spec.model.name[:3], spec.monitor, spec.dataset) == ("hf:", None, "null")


def test_a_dry_run_gives_each_stage_and_makes_nothing(tmp_path):
    write_classes(tmp_path / "photos", {"cat": 20, "dog": 20})
    write_experiment(tmp_path, **SMALL, monitor={}, provenance={})
    before = set(tmp_path.rglob("*"))
    done = fedcore(
        "run", "experiment.yaml", "--data", "photos", "--sites", 2, "--out", "run", "--dry-run", cwd=tmp_path
    )
    stages = [line.split("  ")[0] for line in done.stdout.splitlines()]
    assert stages[1:-4] == ["Reading", "Training", "Monitor", "Testing", "Drift reference", "Provenance"]
    assert stages[-4:-1] == ["In all", "Memory", "Disk"]
    assert set(tmp_path.rglob("*")) == before


def test_init_names_a_run_after_the_folder_if_the_files_name_says_nothing(tmp_path):
    (tmp_path / "reviews").mkdir()
    (tmp_path / "reviews" / "labels.csv").write_text("text,label\ngood,a\nbad,b\n")
    fedcore("init", "reviews/labels.csv", cwd=tmp_path)
    assert load_experiment(tmp_path / "experiment.yaml").metadata.name == "reviews"


@pytest.mark.parametrize(("cats", "is_skewed"), [((36, 4), True), ((22, 17), False)])
def test_init_adjusts_for_sites_whose_classes_differ(tmp_path, cats, is_skewed):
    for site, count in zip("ab", cats, strict=True):
        write_classes(tmp_path / site, {"cat": count, "dog": 40 - count}, 96, seed=count)
    fedcore("init", "--site", "a=a", "--site", "b=b", cwd=tmp_path)
    train = load_experiment(tmp_path / "experiment.yaml").spec.train
    assert (train.logit_adjustment, train.freeze_batch_norm) == (is_skewed or None, True)
