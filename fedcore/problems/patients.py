"""Sums by patient. A patient's examples are correlated, so a variance must add them up before it squares them."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """A proportion or a mean, and what its cluster-robust variance needs. Each field is a sum over patients."""

    hits: float  # for a mean, the total
    trials: int
    hits_squared: float
    hits_by_trials: float
    trials_squared: int
    patients: int  # that have a trial


def by_patient(values: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Adds up each patient's rows. Booleans are counted."""
    order = patients.argsort(kind="stable")
    starts = np.unique(patients[order], return_index=True)[1]
    return np.add.reduceat(values[order], starts, axis=0, dtype=np.int64 if values.dtype == bool else None)


def moments_of(is_hit: np.ndarray, is_trial: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """The `Moments` of the share of trials that are hits. It maps (examples, ...) to (..., the fields)."""
    return moments_of_ratio(is_hit & is_trial, is_trial, patients)


def moments_of_ratio(numerators: np.ndarray, denominators: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """The `Moments` of the ratio of any two sums over the examples, with the shapes of `moments_of`."""
    hits, trials = by_patient(numerators, patients), by_patient(denominators, patients)
    parts = (hits, trials, hits * hits, hits * trials, trials * trials, trials > 0)
    return np.stack([part.sum(axis=0) for part in parts], axis=-1)


def count_patients(is_member: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """How many patients have an example in each group. It maps (examples, ...) to (...)."""
    return (by_patient(is_member, patients) > 0).sum(axis=0)
