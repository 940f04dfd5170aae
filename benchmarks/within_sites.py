"""AUROC within sites, which a model cannot raise by recognising the site."""

from statistics import fmean

import numpy as np
from sklearn.metrics import roc_auc_score


def auroc_within_sites(scores: np.ndarray, labels: np.ndarray, sites: np.ndarray) -> float:
    """The mean over classes of the AUROC among pairs from one site."""

    def of_class(label: int) -> float:
        sides = [(labels[sites == site] == label, scores[sites == site, label]) for site in set(sites)]
        pairs = [(is_member.sum() * (~is_member).sum(), is_member, own) for is_member, own in sides]
        areas, weights = zip(*((roc_auc_score(*side), count) for count, *side in pairs if count), strict=True)
        return fmean(areas, weights)

    return fmean(map(of_class, set(labels)))
