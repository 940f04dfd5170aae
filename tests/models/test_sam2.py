import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import binary_fill_holes
from skimage import data

from benchmarks.masks import best_overlaps
from fedcore.demo.scenes import STAMP_COLOUR, scene
from fedcore.models.download import model_folder
from fedcore.models.foundation.catalogue import QUALITIES
from fedcore.models.foundation.sam2.decoder import ImageDecoder, Sample, grid
from fedcore.models.foundation.sam2.encoder import ImageFeatures
from fedcore.models.foundation.sam2.generator import Sam2Segmenter
from fedcore.models.foundation.sam2.meta import MetaSegmenter
from fedcore.models.foundation.sam2.prompts import WINDOW, farthest_first, most_unlike, sample_around

CPU = torch.device("cpu")
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
PHOTO = np.asarray(Image.fromarray(data.astronaut()).resize((200, 240)))
SPARSE = dataclasses.replace(QUALITIES["exact"], points_per_side=8)  # the benchmark compares the full grid


@pytest.fixture(scope="module")
def folder():
    return model_folder("facebook/sam2.1-hiera-tiny")


@pytest.fixture(scope="module")
def stock_masks(folder):
    masks = MetaSegmenter(folder, CPU, SPARSE)(PHOTO)
    assert len(masks) >= 5
    return masks


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_exact_gives_the_masks_of_metas_generator(folder, stock_masks, device):
    [ours] = Sam2Segmenter(folder, SPARSE, torch.device(device), "float32")([PHOTO])
    assert len(ours) == len(stock_masks)
    assert best_overlaps(stock_masks, ours).min() > 0.99


@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "bfloat16"), ("cpu", "int8"), pytest.param("cuda", "bfloat16", marks=NEEDS_CUDA)]
)
def test_fast_finds_a_small_stamp_in_each_precision(folder, device, precision):
    if (device, precision) == ("cpu", "bfloat16") and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this CPU has no bfloat16")
    image = np.asarray(scene("coffee", stamped=True, random=np.random.default_rng(0)))
    [masks] = Sam2Segmenter(folder, QUALITIES["fast"], torch.device(device), precision)([image])
    assert best_overlaps(binary_fill_holes((image == STAMP_COLOUR).all(axis=2))[None], masks).item() > 0.85


@pytest.mark.parametrize("side", [42, 64])
def test_a_sample_has_the_cell_of_its_point_and_stands_for_every_cell_once(side):
    points = grid(32)
    rows, weights = sample_around(points, side)
    x, y = (points * side).long().T
    assert (rows[:, : WINDOW**2] == (side * y + x)[:, None]).any(dim=1).all()
    assert (weights.min(), weights.sum(dim=1).unique().tolist()) == (0, [side**2])


@torch.inference_mode()
def test_a_sample_whose_weights_add_up_to_each_cell_once_decodes_as_the_whole_image_does(folder):
    segmenter = Sam2Segmenter(folder, dataclasses.replace(SPARSE, input_size=256), CPU, "float32")
    decode, points, cells = ImageDecoder(segmenter._decoder, *segmenter._encoder([PHOTO])), grid(2), 16**2
    rows = torch.cat([torch.arange(cells), torch.arange(100)]).expand(len(points), -1)
    weights = torch.cat([torch.full([100], 0.25), torch.ones(cells - 100), torch.full([100], 0.75)]).expand_as(rows)
    whole, sampled = decode(points, 0), decode(points, 0, Sample(rows, weights))
    torch.testing.assert_close(sampled.iou, whole.iou, atol=1e-4, rtol=0)
    torch.testing.assert_close(sampled.logits[:, :cells], whole.logits, atol=1e-2, rtol=0)


def test_screening_keeps_most_of_the_stock_masks(folder, stock_masks):
    [ours] = Sam2Segmenter(folder, dataclasses.replace(SPARSE, approximate=True), CPU, "float32")([PHOTO])
    assert np.mean(best_overlaps(stock_masks, ours) > 0.7) >= 0.8


def test_each_next_point_is_the_farthest_from_all_earlier_ones():
    places = np.array([0, 1, 4, 5, 20])
    assert farthest_first(np.abs(places[:, None] - places), 4) == [2, 4, 0, 1]  # 4 is the median


def test_one_odd_cell_is_prompted_before_the_corners_of_a_plain_image():
    coarse, middle = torch.zeros(8, 8, 256), torch.zeros(16, 16, 64)
    coarse[2, 5] = 1
    chosen = most_unlike(ImageFeatures(coarse, middle, fine=torch.zeros(32, 32, 32)), side=8, count=2)
    assert chosen[1].tolist() == [5.5 / 8, 2.5 / 8]


def test_a_blank_image_is_prompted_at_distinct_points():
    blank = ImageFeatures(torch.zeros(8, 8, 256), torch.zeros(16, 16, 64), torch.zeros(32, 32, 32))
    assert len(most_unlike(blank, side=8, count=20).unique(dim=0)) == 20


def test_an_image_with_no_confident_mask_gives_none(folder):
    impossible = dataclasses.replace(QUALITIES["fast"], prompts=4, predicted_iou=1)
    assert Sam2Segmenter(folder, impossible, CPU, "float32")([PHOTO])[0].shape == (0, 240, 200)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_batch_of_images_of_different_sizes_gives_each_its_own_masks(folder, device):
    images, quality = [PHOTO, data.coffee()[::2, ::2], PHOTO], dataclasses.replace(QUALITIES["fast"], prompts=25)
    alone, together = (Sam2Segmenter(folder, quality, torch.device(device), "float32", n) for n in (1, 2))
    first, second, again = together(images)
    assert np.array_equal(first, again)  # in other company
    for expected, found in zip(alone(images[:2]), [first, second], strict=True):
        assert len(found) == len(expected) > 0
        assert best_overlaps(expected, found).min() > 0.99


@NEEDS_CUDA
def test_a_gpu_is_not_waited_for_point_by_point(folder):
    segment = Sam2Segmenter(folder, QUALITIES["fast"], torch.device("cuda"), "bfloat16", at_once=8)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            segment([PHOTO] * 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) / 8 < QUALITIES["fast"].prompts / 8
