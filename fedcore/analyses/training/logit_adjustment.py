"""Logit adjustment by site (Menon et al. 2021): each site adds its own log class shares to the logits in training.

The site's case mix then explains itself, so the model earns nothing by recognising the site, and learns as if all
classes were equally common. The shares never leave the site.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

PSEUDOCOUNT = 0.5  # Jeffreys's prior, which keeps the logit of an absent class finite


def log_shares(labels: np.ndarray, classes: int) -> np.ndarray:
    counts = np.bincount(labels, minlength=classes) + PSEUDOCOUNT
    return np.log(counts / counts.sum())


def adjustment(labels: np.ndarray, classes: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that adjusts a batch's logits at the site with these labels.

    The logit of a class that the site lacks gets no gradient. That would be tiny, but always downwards, and AdamW would
    make full steps of it. The model would then never give a class that most sites lack. A site with one class is the
    exception: that push is all that it can teach, and it counts only where no site has more.
    """
    shift = torch.tensor(log_shares(labels, classes), dtype=torch.float32, device=device)
    is_held = np.bincount(labels, minlength=classes) > 0
    is_taught = torch.tensor(is_held | (is_held.sum() == 1), device=device)
    return lambda logits: torch.where(is_taught, logits, logits.detach()) + shift


def informative_examples(labels: np.ndarray) -> int:
    """A site's weight in the mean: its examples, times the chance that two of them differ in class (Gini impurity).

    A site with one class has nothing left to teach. AdamW would take full steps there all the same, each towards that
    class, and the largest such site would make the model give one answer.
    """
    return max(1, round(len(labels) - np.square(np.bincount(labels)).sum() / len(labels)))
