"""Which points of the grid are worth a prompt.

Most of a grid lies on a few large things, and finds those again and again. So each next point is the one least like all
earlier ones, by the encoder's features and by place (Gonzalez 1985). A stamp on a retina is unlike the rest, and so
comes early.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedcore.models.sam2.decoder import grid
from fedcore.models.sam2.encoder import ImageFeatures

PLACE = 3.0  # what crossing the image adds to a distance. Features lie about 1 from their mean.


def most_unlike(features: ImageFeatures, side: int, count: int) -> Tensor:
    """(count, 2) of the side × side points, the most telling first."""
    points = grid(side).to(features.coarse.device)
    looks = torch.cat([_on_the_grid(features.coarse, side), _on_the_grid(features.middle, side)], dim=1) / 2**0.5
    described = torch.cat([looks, PLACE * points], dim=1)
    return points[farthest_first(torch.cdist(described, described).cpu().numpy(), count)]


def farthest_first(distances: np.ndarray, count: int) -> list[int]:
    """From the most central point on, each is the farthest from all before it."""
    order, nearest = [int(distances.sum(axis=1).argmin())], np.full(len(distances), np.inf)
    while len(order) < count:
        nearest = np.minimum(nearest, distances[order[-1]])
        order.append(int(nearest.argmax()))
    return order


def _on_the_grid(features: Tensor, side: int) -> Tensor:
    """(points, channels), centred, with a mean squared length of 1."""
    cells = F.adaptive_avg_pool2d(features.float().permute(2, 0, 1), side).flatten(1).T
    cells = cells - cells.mean(dim=0)
    return cells / cells.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
