"""A segmenter's overlaps with a site's masks, and its test figures with 95% intervals by patient."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedcore.analyses.evaluation.intervals import Estimate, on_log_scale, symmetric, variance_by_patient, wilson
from fedcore.core.values import Value
from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Example, Progress
from fedcore.models.predicting import problem_of
from fedcore.problems.overlap import overlap_of, overlaps
from fedcore.problems.patients import Moments
from fedcore.problems.segmentation import FIGURES, MaskScores

if TYPE_CHECKING:
    from fedcore.models.networks import Network


class StructureMetrics(Value):
    images: int  # that have it
    figures: dict[str, Estimate | None]


def overlaps_with(
    network: "Network", data: Dataset, examples: Sequence[Example], progress: Progress, is_exact: bool
) -> np.ndarray:
    """Each example's overlap record. An exact one is measured on the mask's own grid, and otherwise on the model's."""
    import torch

    from fedcore.models.segmenting import label_map, logits_on_grid

    card, records = network.card, overlaps(len(examples), len(network.card.classes))
    for done, example in enumerate(examples):
        progress(done, len(examples))
        outlined = data.outlined(example, card.classes, card.resampling)
        logits, true, spacing = logits_on_grid(network, outlined[..., :-1]), outlined[..., -1].astype(np.uint8), None
        loss = problem_of(card).loss(logits[None], torch.from_numpy(true)[None].long()).item()
        if is_exact:
            true, spacing = (
                data.outline(example, card.classes),
                example.geometry.spacing if example.geometry else (1, 1),
            )
        (records[done],) = overlap_of(true, label_map(logits, true.shape), len(card.classes), loss, spacing)
    return records


def figures_of_masks(total: MaskScores) -> tuple[dict[str, Estimate | None], list[StructureMetrics]]:
    """The means over the structures, and each structure's figures."""
    means, *each = (
        {name: estimate_of(name, Moments(*moments)) for name, moments in zip(FIGURES, own, strict=True)}
        for own in total.moments.swapaxes(0, 1).tolist()
    )
    return means, [StructureMetrics(images=n, figures=own) for n, own in zip(total.examples, each, strict=True)]


def estimate_of(figure: str, moments: Moments) -> Estimate | None:
    """One of a segmenter's `FIGURES`, with the kind of interval that suits it. None if no patient has it."""
    if not (patients := round(moments.patients)):
        return None
    if figure in ("missed", "falseAlarms"):
        return wilson(min(max(0, moments.hits), patients), patients)
    mean, variance = moments.hits / moments.trials, variance_by_patient(moments) * (patients > 1)
    if figure in ("hd95", "assd"):
        return on_log_scale(max(0, mean), variance, patients)
    found = symmetric(mean, variance, patients)
    return Estimate(*np.clip(found, 0, 1).tolist()) if figure == "dice" else found
