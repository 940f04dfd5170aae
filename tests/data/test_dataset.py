import os
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from fedcore.core.errors import DataError, InputError
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import pooled
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan
from tests.pictures import write_classes


def places(manifest, sharding):
    return {
        e.digest: (site, e.split)
        for site, shard in enumerate(sharding.partition(manifest, 3, 0))
        for e in shard.examples
    }


def write_npz(path, count=2000, **arrays):
    images = np.random.default_rng(0).integers(0, 256, (count, 4, 4), np.uint8)
    np.savez(path, **{"train_images": images, "train_labels": np.arange(count) % 2, **arrays})
    return path


@pytest.mark.parametrize("sharding", [Sharding(), Sharding(dirichlet=0.5, quantity=1)])
def test_new_and_renamed_files_move_no_old_ones(tmp_path, sharding):
    before = places(scan(write_classes(tmp_path, {"cat": 200, "dog": 200}, size=4)), sharding)
    (tmp_path / "cat/0-0.png").rename(tmp_path / "cat/renamed.png")
    after = places(scan(write_classes(tmp_path, {"cat": 20, "ant": 20}, size=4, seed=1)), sharding)
    assert len(after) == 440
    assert before.items() <= after.items()


def test_splits_are_70_15_15_and_iid_sites_are_even(tmp_path):
    dealt = places(scan(write_npz(tmp_path / "a.npz")), Sharding()).values()
    splits, sites = Counter(split for _, split in dealt), Counter(site for site, _ in dealt)
    assert splits == pytest.approx({"train": 1400, "val": 300, "test": 300}, abs=62)  # three standard deviations
    assert list(sites.values()) == pytest.approx([667] * 3, abs=64)


def test_a_small_dirichlet_concentration_gives_a_class_to_one_site(tmp_path):
    shards = Sharding.parse("dirichlet:0.001").partition(scan(write_npz(tmp_path / "a.npz")), 4, 0)
    assert max(sum(e.label == "0" for e in shard.examples) for shard in shards) > 990


def test_quantity_skew_makes_sites_unequal_but_keeps_their_classes_even(tmp_path):
    shards = Sharding.parse("quantity:1").partition(scan(write_npz(tmp_path / "a.npz", 6000)), 4, 0)
    sizes = [len(shard.examples) for shard in shards]
    assert (sum(sizes), max(sizes) > 2 * min(sizes)) == (6000, True)
    for shard, size in zip(shards, sizes, strict=True):
        assert sum(e.label == "0" for e in shard.examples) == pytest.approx(size / 2, abs=1.5 * size**0.5)


def test_feature_skew_gives_each_site_a_camera_which_its_images_keep_when_pooled(tmp_path):
    whole = scan(write_classes(tmp_path / "photos", {"cat": 30}))
    shards = Sharding.parse("feature:0.8").partition(whole, 3, 0)
    assert [shard.examples for shard in shards] == [shard.examples for shard in Sharding().partition(whole, 3, 0)]
    seen = []
    for number, manifest in enumerate([*shards, whole, pooled(shards)]):
        freeze(manifest, tmp_path / str(number))
        data = Dataset(tmp_path / str(number))
        seen.append(
            {data.manifest.pixel_key(e): tuple(data.image(e).mean(axis=(0, 1))) for e in data.manifest.examples}
        )
    colours = [np.mean(list(images.values()), axis=0) for images in seen[:4]]
    assert min(np.abs(one - other).max() for one, other in combinations(colours, 2)) > 10
    assert seen[4] == seen[0] | seen[1] | seen[2]
    assert not seen[4].keys() & seen[3].keys()  # or they would share cached segments


@pytest.mark.parametrize(
    "text", ["dirichlet", "dirichlet:0", "dirichlet:nan", "random", "feature:2", "quantity:inf", "feature:1,feature:1"]
)
def test_an_unknown_split_shows_the_valid_ones(text):
    with pytest.raises(InputError, match="Use iid, dirichlet"):
        Sharding.parse(text)


def test_given_test_images_stay_the_only_test_images(tmp_path):
    write_classes(tmp_path / "train", {"cat": 40}, size=4)
    write_classes(tmp_path / "test", {"cat": 5}, size=4, seed=1)
    examples = scan(tmp_path).examples
    assert all((e.split == "test") == e.file.startswith("test") for e in examples)
    assert {e.split for e in examples} == {"train", "val", "test"}


def test_odd_entries_are_skipped_with_a_reason_and_an_empty_class_is_noted(tmp_path):
    write_classes(tmp_path, {"cat": 2, "cafe\u0301": 1, "empty": 0})
    (tmp_path / "cat/broken.jpg").write_bytes(b"no")
    (tmp_path / "cat/.DS_Store").write_bytes(b"no")
    (tmp_path / "cat/loop").symlink_to(tmp_path / "cat")
    os.mkfifo(tmp_path / "cat/pipe.png")
    manifest = scan(tmp_path)
    assert Counter(e.label for e in manifest.examples) == {"cat": 2, "caf\xe9": 1}
    assert [file for file, _ in manifest.skipped] == ["cat/broken.jpg", "cat/pipe.png"]
    assert manifest.empty_classes == ["empty"]


def test_a_frozen_run_ignores_new_files_and_notices_changed_ones(tmp_path):
    data = write_classes(tmp_path / "data", {"cat": 2})
    (data / "cat/0-1.png").rename(data / "cat" / os.fsdecode(b"latin-\xe9.png"))
    freeze(scan(data), tmp_path / "run")
    write_classes(data, {"cat": 2}, seed=1)
    dataset = Dataset(tmp_path / "run")
    assert [dataset.image(e).shape for e in dataset.manifest.examples] == [(32, 32, 3)] * 2
    (data / "cat/1-0.png").replace(data / "cat/0-0.png")
    with pytest.raises(DataError, match=r"0-0\.png has changed"):
        [dataset.image(e) for e in dataset.manifest.examples]


def test_classes_txt_names_the_labels_of_an_npz_in_its_folder(tmp_path):
    write_npz(tmp_path / "a.npz", count=3)
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfnormal\r\nill\r\n")
    assert {e.row: e.label for e in scan(tmp_path).examples} == {0: "normal", 1: "ill", 2: "normal"}


@pytest.mark.parametrize(
    "labels",
    [np.array([[0], [1], [1]], np.uint8), np.array([0.0, 1, 1]), np.eye(2)[[0, 1, 1]], np.array([b"0", b"1", b"1"])],
)
def test_an_npzs_labels_may_be_a_column_as_in_medmnist_or_floats_one_hot_or_bytes(tmp_path, labels):
    manifest = scan(write_npz(tmp_path / "a.npz", count=3, train_labels=labels))
    assert {e.row: e.label for e in manifest.examples} == {0: "0", 1: "1", 2: "1"}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_labels": np.array([{}] * 4)}, "never unpickled"),
        ({"train_labels": np.zeros(3, int)}, "one label for each"),
        ({"train_labels": np.full(4, 0.5)}, "whole numbers or as text"),
        ({"train_labels": np.full((4, 14), 2)}, "more than 1s and 0s"),
        ({"train_images": np.zeros((4, 8, 8))}, "Save images as uint8"),
        ({"train_images": np.zeros((4, 3, 8, 8), np.uint8)}, r"\(images, height, width, 3\)"),
    ],
)
def test_a_wrong_npz_says_how_to_save_it(tmp_path, arrays, message):
    with pytest.raises(DataError, match=message):
        scan(write_npz(tmp_path / "a.npz", count=4, **arrays))
