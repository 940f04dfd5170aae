"""Integrated Gradients and occlusion, through Captum. Neither needs a layer, so they suit any architecture.

Both compare an image with the model's mean colour, which is also what the deletion metric paints with.
"""

from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from fedcore.analyses.attribution.base import Attribution, ForwardPass, pixel_cells
from fedcore.core.errors import InputError

GRID, VOLUME_GRID = 8, 4  # cells along a map's side
PATH_STEPS = 32  # Gauss-Legendre nodes of the path integral


class _CaptumMethod(Attribution):
    def __init__(self) -> None:
        if find_spec("captum") is None:
            raise InputError(
                "This spec.monitor.method needs Captum. "
                'Run pip install "fedcore-xai[captum]" at the hub and at every site.'
            )


class IntegratedGradients(_CaptumMethod):
    """Integrated Gradients (Sundararajan et al. 2017), summed over each cell's pixels and channels.

    A map adds up to the image's score less a blank image's, apart from the error of the quadrature.
    """

    def maps(self, batch: ForwardPass) -> Tensor:
        from captum import attr

        by_pixel = attr.IntegratedGradients(batch.score).attribute(
            batch.inputs,
            additional_forward_args=(batch.labels,),
            n_steps=PATH_STEPS,
            internal_batch_size=batch.network.batch_size,
        )
        return _cell_sums(by_pixel.sum(dim=1))


class Occlusion(_CaptumMethod):
    """Occlusion (Zeiler and Fergus 2014): how far the score falls when one cell alone is masked."""

    def maps(self, batch: ForwardPass) -> Tensor:
        from captum import attr

        shape = batch.inputs.shape[2:]
        # Captum's Occlusion slides a window of one size, but cells differ in size unless GRID divides the image's side.
        by_pixel = attr.FeatureAblation(batch.score).attribute(
            batch.inputs,
            additional_forward_args=(batch.labels,),
            feature_mask=torch.tensor(pixel_cells(shape, _grid(shape)), device=batch.inputs.device)[None, None],
            perturbations_per_eval=batch.network.batch_size // len(batch.inputs),
        )[:, 0]
        return _cell_sums(by_pixel) / _cell_sums(torch.ones_like(by_pixel))  # each pixel holds its cell's value


def _grid(shape: Sequence[int]) -> list[int]:
    return [min(GRID if len(shape) == 2 else VOLUME_GRID, size) for size in shape]


def _cell_sums(by_pixel: Tensor) -> Tensor:
    """(images, *shape) to (images, *grid). Unlike a scatter, a matrix product is deterministic on a GPU."""
    sums, shape = by_pixel.float(), by_pixel.shape[1:]
    for size, side in zip(shape, _grid(shape), strict=True):  # each product moves its axis to the end
        cells = torch.tensor(pixel_cells([size], [side]), device=sums.device)
        sums = torch.tensordot(sums, torch.nn.functional.one_hot(cells).float(), dims=([1], [0]))
    return sums
