"""Chooses the few points of a grid that are worth decoding in full.

Most points lie on a few large objects, and find those repeatedly. So they are first thinned by farthest-point sampling
over the encoder's features and position (Gonzalez 1985), which keeps a stamp on a retina, as it is unlike the rest.

They are then screened. Each is decoded on a sample of the cells: all that are near it, and a lattice over the rest.
That shows a small mask whole and a large one roughly, for a fraction of the cost. One prompt is kept for each mask.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from fedcore.models.foundation.catalogue import BOX_OVERLAP, STABILITY
from fedcore.models.foundation.sam2.decoder import Decoded, ImageDecoder, Sample, grid
from fedcore.models.foundation.sam2.encoder import ImageFeatures

PLACE = 3.0  # what crossing the image adds to a distance. Features lie about 1 from their mean.
WINDOW, LATTICE = 9, 7  # cells along a side of each part of a sample
SLACK = 0.02  # by which a sample may underrate a mask's IoU


def most_unlike(features: ImageFeatures, side: int, count: int) -> Tensor:
    """Chooses (count, 2) of the side × side grid points, by farthest-point sampling."""
    points = grid(side).to(features.coarse.device)
    looks = torch.cat([_on_the_grid(features.coarse, side), _on_the_grid(features.middle, side)], dim=1) / 2**0.5
    described = torch.cat([looks, PLACE * points], dim=1)
    return points[farthest_first(torch.cdist(described, described).cpu().numpy(), count)]


def farthest_first(distances: np.ndarray, count: int) -> list[int]:
    """Farthest-point sampling that starts at the most central point."""
    order, nearest = [int(distances.sum(axis=1).argmin())], np.full(len(distances), np.inf)
    while len(order) < count:
        nearest = np.minimum(nearest, distances[order[-1]])
        order.append(int(nearest.argmax()))
    return order


def screened(decode: ImageDecoder, points: Tensor, side: int, min_iou: float, at_once: int) -> Tensor:
    """The points whose masks promise to be confident, stable and distinct, on a map of side × side cells."""
    whole, found = sample_around(points, side), []
    for batch in torch.arange(len(points), device=points.device).split(at_once):
        decoded = decode(points[batch], min_iou - SLACK, Sample(whole.rows[batch], whole.weights[batch]))
        found.append(decoded._replace(prompts=batch[decoded.prompts]))
    logits, iou, prompts = Decoded(*map(torch.cat, zip(*found, strict=True)))
    core, reach = (((logits > level).sum(dim=2) * whole.weights[prompts]).sum(dim=1) for level in (1, -1))
    logits, iou, prompts = (own[core / reach >= STABILITY] for own in (logits, iou, prompts))
    return points[prompts[nms(_boxes_on_sample(logits > 0, whole.rows[prompts], side), iou, BOX_OVERLAP)].unique()]


def sample_around(points: Tensor, side: int) -> Sample:
    """For each point, a window of cells around it, and one cell for what that leaves of each block of the lattice."""
    cells = torch.arange(side, device=points.device)
    blocks, centres = cells * LATTICE // side, (2 * cells[:LATTICE] + 1) * side // (2 * LATTICE)
    near = ((points * side).long() - WINDOW // 2).clamp(0, side - WINDOW)[..., None] + cells[:WINDOW]  # (P, 2, WINDOW)
    window = (side * near[:, 1, :, None] + near[:, 0, None]).flatten(1)
    lattice = (side * centres[:, None] + centres).flatten().expand(len(points), -1)
    sizes, covered = blocks.bincount(), F.one_hot(blocks[near], LATTICE).sum(dim=2)
    left = (sizes[:, None] * sizes - covered[:, 1, :, None] * covered[:, 0, None]).flatten(1)
    return Sample(torch.cat([window, lattice], dim=1), torch.cat([torch.ones_like(window), left], dim=1).float())


def _boxes_on_sample(is_inside: Tensor, rows: Tensor, side: int) -> Tensor:
    """(masks, 4) as left, top, right and bottom, of (masks, N, 16) pixels in the cells `rows`."""
    by_axis = is_inside.view(*rows.shape, 2, 2, 2, 2).view(torch.uint8)  # the quadrant's y and x, then the pixel's
    offsets, lows, highs = torch.arange(4, device=rows.device), [], []
    for cell, across in ((rows % side, (2, 4)), (rows // side, (3, 5))):
        has, places = by_axis.amax(dim=across).flatten(2).bool(), 4 * cell[..., None] + offsets
        lows.append(places.where(has, 4 * side).amin(dim=(1, 2)))
        highs.append(places.where(has, 0).amax(dim=(1, 2)) + 1)
    return torch.stack(lows + highs, dim=1).float()


def _on_the_grid(features: Tensor, side: int) -> Tensor:
    """(points, channels), centred, with a mean squared length of 1."""
    cells = F.adaptive_avg_pool2d(features.float().permute(2, 0, 1), side).flatten(1).T
    cells = cells - cells.mean(dim=0)
    return cells / cells.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
