"""A segmenter's figures and its loss against MONAI's, and the site check on masks whose faults are known."""

from itertools import pairwise

import nibabel
import numpy as np
import pytest
import torch
from monai import losses, metrics
from monai.networks import one_hot

from fedcore.analyses.evaluation.metrics import metrics_of_cases
from fedcore.analyses.evaluation.outlines import outline_findings
from fedcore.data.manifest import Example
from fedcore.problems.overlap import overlap_of
from fedcore.problems.segmentation import Segmentation
from tests.volumes.scans import ball


def figures_of(pairs, classes, spacing, patients=None):
    records = np.concatenate([overlap_of(*pair, len(classes), spacing=spacing) for pair in pairs])
    examples = [
        Example(str(row), None, "|".join(classes), str(row), "test", patient=patients and patients[row])
        for row in range(len(pairs))
    ]
    return metrics_of_cases(Segmentation().cases(records, examples, classes))


def monais(pairs, structures, spacing):
    found = []
    for pair in pairs:
        true, predicted = (one_hot(torch.tensor(mask.copy())[None, None], structures + 1) for mask in pair)
        found.append(
            [
                metrics.compute_dice(predicted, true, include_background=False),
                metrics.compute_hausdorff_distance(predicted, true, percentile=95, spacing=spacing),
                metrics.compute_average_surface_distance(predicted, true, symmetric=True, spacing=spacing),
            ]
        )
    return np.mean(found, axis=0)[:, 0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (0.7, 1.0, 2.5), (1.0, 1.0)])
def test_dice_and_distances_equal_monais_on_real_masks(real_data, spacing):
    """One person's hippocampus stands for the prediction of the next one's."""
    files = sorted((real_data / "volumes/masks").iterdir())[:5]
    masks = [np.asarray(nibabel.load(file).dataobj, np.uint8)[:30, :44, :24] for file in files]
    masks = [mask if len(spacing) == 3 else mask.max(axis=0) for mask in masks]
    pairs = list(pairwise(masks))
    ours, expected = figures_of(pairs, ["1", "2"], spacing), monais(pairs, 2, spacing)
    for name, by_structure in zip(("dice", "hd95", "assd"), expected, strict=True):
        assert [own.figures[name].value for own in ours.structures] == pytest.approx(by_structure, rel=1e-5)
        assert ours.errors[name] == pytest.approx(by_structure.mean(), rel=1e-5)


@pytest.mark.parametrize("shape", [(9, 7), (5, 6, 4)])
def test_the_loss_equals_monais(shape):
    random = torch.Generator().manual_seed(0)
    logits, masks = torch.randn(4, 3, *shape, generator=random), torch.randint(3, (4, *shape), generator=random)
    oracle = losses.DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, smooth_nr=1, smooth_dr=1)
    torch.testing.assert_close(Segmentation().loss(logits, masks).mean(), oracle(logits, masks[:, None]))


def test_each_patient_counts_once_and_a_miss_has_no_distance():
    _, disc = ball(np.random.default_rng(0), (20, 20))
    right, missed, false_alarm = (disc, disc), (disc, 0 * disc), (0 * disc, disc)
    found = figures_of([right, right, right, missed, false_alarm], ["1"], (1, 1), patients="aaabc").errors
    assert found == {"dice": 0.5, "hd95": 0, "assd": 0, "sizeBias": -1, "missed": 0.5, "falseAlarms": 1}


def findings_with(growths, seed, look_different=False):
    """Each site has 25 patients, and outlines err by about a pixel."""
    by_site = {}
    for site, grown in growths.items():
        random, pairs = np.random.default_rng([seed, ord(site)]), []
        for error in random.normal(grown, 1, 25):
            state = random.integers(2**32)
            pairs.append([ball(np.random.default_rng(state), (48, 48), more)[1] for more in (error, 0)])
        own = figures_of(pairs, ["1"], None)
        by_site[site] = {"patients": own.patients, "intervals": own.intervals, **own.errors}
    return list(outline_findings({"bySite": by_site}, len(growths), look_different))


def test_a_site_that_draws_wider_is_named_and_clean_sites_seldom_are():
    (found,) = findings_with({"a": 0, "b": 1.5, "c": 0}, seed=0)
    assert (found.kind, found.sites, "b draws its outlines larger" in found.sentence) == ("outlines", ["b"], True)
    kinds = [findings_with(dict.fromkeys("abc", 0), seed)[0].kind for seed in range(40)]
    assert kinds.count("outlines-not-found") >= 39


def test_no_site_is_said_to_draw_differently_where_the_images_look_different():
    (found,) = findings_with({"a": 0, "b": 1.5, "c": 0}, seed=0, look_different=True)
    assert (found.kind, "b draws" in found.sentence) == ("size-bias", False)
