import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fedcore.analyses.augmentation import augmented
from fedcore.core.errors import InputError
from fedcore.data.dataset import temporary_dataset
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.readers.label_maps import read_label_map
from fedcore.data.scanning import scan
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.train import Augmentation
from tests.volumes.scans import ball, save, write_balls

_, DISC = ball(np.random.default_rng(0), (96, 128))
CUT_OUT = 255 * DISC[..., None].repeat(4, axis=2)  # a white disc on a transparent background


def with_palette(mask):
    (image := Image.fromarray(mask).convert("P")).putpalette([0, 0, 0, 128, 0, 0])
    return image


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("ones.png", Image.fromarray(DISC)),
        ("white.png", Image.fromarray(255 * DISC)),
        ("bits.png", Image.fromarray(DISC > 0)),
        ("deep.png", Image.fromarray(DISC.astype(np.uint16))),
        ("floats.tif", Image.fromarray(DISC.astype(np.float32))),
        ("lossy.jpg", Image.fromarray(255 * DISC)),
        ("palette.png", with_palette(DISC)),
        ("transparent.png", Image.fromarray(CUT_OUT)),
        ("transparent.tif", Image.fromarray(CUT_OUT)),
        ("transparent.gif", Image.fromarray(CUT_OUT)),
    ],
)
def test_a_mask_is_the_same_however_it_was_saved(tmp_path, name, image):
    image.save(tmp_path / name)
    mask = read_label_map(tmp_path / name)
    assert len(mask.names()) == 1
    np.testing.assert_equal(mask.codes > 0, DISC > 0)


def test_a_16_bit_masks_transparent_areas_are_background(tmp_path):
    tifffile.imwrite(file := tmp_path / "mask.tif", 257 * CUT_OUT.astype(np.uint16), photometric="rgb")
    np.testing.assert_equal(read_label_map(file).codes, 255 * DISC)


def test_an_8_bit_mask_that_was_saved_in_16_bits_keeps_its_structures_apart(tmp_path):
    assert read_label_map(save(tmp_path / "mask.png", 257 * np.array([[0, 1, 2]], np.uint16))).names() == ["1", "2"]


def test_a_mask_beside_labels_has_its_transparent_areas_outside(tmp_path):
    save(tmp_path / "a.png", DISC)
    save(tmp_path / "outline.png", np.array([[[255] * 4, [0] * 4]] * 2, np.uint8))
    (tmp_path / "labels.csv").write_text("file,label,mask\na.png,ill,outline.png")
    spec = DatasetSpec(path=tmp_path / "labels.csv", columns={"label": "label", "mask": "mask"})
    with temporary_dataset(manifest := scan(spec)) as data:
        assert data.mask(manifest.examples[0], ResizeCrop(size=2), 2).tolist() == [[True, False]] * 2


def test_sites_that_save_ones_and_white_agree(tmp_path):
    ones, white = (write_balls(tmp_path / name, 3, (16, 16)) for name in ("ones", "white"))
    for file in (tmp_path / "white/masks").iterdir():
        save(file, 255 * np.array(Image.open(file)))
    assert (scan(ones).task, scan(ones).classes(), scan(white).classes()) == ("segmentation", {"1"}, {"1"})


def test_a_mask_may_store_its_axes_in_another_order_than_its_volume(tmp_path):
    dataset, file = write_balls(tmp_path, 2, (8, 10, 12)), tmp_path / "masks/0.nii.gz"
    expected = read_label_map(file).codes
    nibabel.save(nibabel.load(file).as_reoriented([[2, -1], [0, 1], [1, -1]]), file)
    np.testing.assert_equal(read_label_map(file).codes, expected)
    assert not scan(dataset).skipped


@pytest.mark.parametrize(
    ("shape", "values", "affine", "words"),
    [
        ((16, 20), np.ones((8, 10), np.uint8), None, "it is 10 × 8 and its image 20 × 16; save both at one size"),
        ((8, 8, 8), np.ones((8, 8, 7), np.uint8), None, "it is 8 × 8 × 7 and its image 8 × 8 × 8"),
        ((8, 8, 8), np.ones((8, 8, 8), np.uint8), np.diag([2, 2, 2, 1]), "its header puts it elsewhere"),
        ((8, 8, 8), np.full((8, 8, 8), 0.3, np.float32), None, "it holds fractions"),
    ],
    ids=["smaller", "a slice short", "elsewhere", "probabilities"],
)
def test_an_example_whose_mask_does_not_fit_is_skipped_with_the_reason(tmp_path, shape, values, affine, words):
    dataset = write_balls(tmp_path, 4, shape)
    save(min((tmp_path / "masks").iterdir()), values, affine)
    (skipped,) = (manifest := scan(dataset)).skipped
    assert f"its mask cannot be used: {words}" in skipped.reason
    assert len(manifest.examples) == 3


def test_masks_that_are_all_of_the_wrong_size_stop_the_run_with_the_reason(tmp_path):
    dataset = write_balls(tmp_path, 3, (16, 16))
    for file in (tmp_path / "masks").iterdir():
        save(file, DISC)
    with pytest.raises(InputError, match="save both at one size"):
        scan(dataset)


def test_a_changed_mask_changes_the_datas_fingerprint(tmp_path):
    before = scan(dataset := write_balls(tmp_path, 3, (16, 16))).fingerprint()
    save(tmp_path / "masks/0.png", np.eye(16, dtype=np.uint8))
    assert scan(dataset).fingerprint() != before


@pytest.mark.parametrize("shape", [(48, 64), (24, 32, 20)])
def test_augmentation_moves_a_mask_with_its_image(shape):
    random = np.random.default_rng(0)
    masks = torch.tensor(np.array([ball(random, shape)[1] for _ in range(8)])).long()
    spec = Augmentation(crop=0.5, rotation=30, shift=0.2, colour=0)
    pixels, moved = augmented(masks[:, None].float(), shape, spec, True, random, masks)
    assert (moved != masks).sum() > 0.5 * masks.sum()
    assert (moved != (pixels[:, 0] > 0.5)).sum() < 0.1 * moved.sum()
