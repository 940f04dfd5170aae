"""Microaggregation (Domingo-Ferrer and Mateo-Sanz 2002): fixed groups of similar segments from different patients.

Subtracting sums over almost the same segments reveals single ones, which is a differencing attack. So a site partitions
its segments once, and from then on replaces each by its group's mean. Any combination of sums then covers whole groups.
A partition is an array that holds each row's group number.
"""

import heapq

import numpy as np

from fedcore.analyses.concepts.tcav.cav import unit

NO_GROUP = -1
MAX_ROWS = 8192  # partitioned at once, as all their pairwise distances are held in memory
GRID = 1024  # coordinates are rounded to multiples of 1 / GRID, so that float32 is exact and all machines agree
JOINING_PENALTY = 1.5  # joining a group loses about this much more variance than starting one at the same distance


def microaggregate(embeddings: np.ndarray, patients: np.ndarray, size: int) -> np.ndarray:
    """Groups of at least `size` rows from different patients. Each group is numbered by one of its rows.

    A row gets NO_GROUP if too few other patients have rows left, and every group already has its patient.
    """
    groups, parts = np.full(len(patients), NO_GROUP), -(-len(patients) // MAX_ROWS)
    for part in range(parts):
        rows = np.argsort(patients, kind="stable")[part::parts]
        found = _Grouping(embeddings[rows], patients[rows], size).tightest_first()
        groups[rows] = np.where(found == NO_GROUP, NO_GROUP, rows[found])
    return groups


def group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row of `values` replaced by the mean of its group's rows."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == len(groups):
        return values
    sums = np.zeros((len(sizes), *values.shape[1:]))
    np.add.at(sums, numbers, values)
    return (sums.T / sizes).T[numbers]


def first_groups(rows: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """The first `count` of the `rows`, together with the other members of their groups."""
    return rows[np.isin(groups[rows], groups[rows[:count]])]


class _Grouping:
    """Greedy grouping of rows that are sorted by patient, the tightest groups first.

    The usual MDAV algorithm starts from the outliers, which would take members from a small, tight cluster such as a
    stamp.
    """

    def __init__(self, embeddings: np.ndarray, patients: np.ndarray, size: int) -> None:
        points = np.rint(GRID * unit(np.nan_to_num(embeddings, posinf=0, neginf=0))).astype(np.float32)
        self._distances, squares = points @ (-2 * points.T), (points**2).sum(axis=1)
        self._distances += squares
        self._distances += squares[:, None]
        _, starts, self._patients = np.unique(patients, return_index=True, return_inverse=True)
        self._edges, self._size = np.append(starts, len(patients)), size
        self._groups = np.full(len(patients), NO_GROUP)
        self._can_join = np.zeros((len(starts), len(patients)), bool)  # by patient and group

    def tightest_first(self) -> np.ndarray:
        queue = [(0.0, row) for row in range(len(self._groups))]  # a cost is recomputed only when it reaches the front
        while queue:
            _, row = heapq.heappop(queue)
            if self._groups[row] != NO_GROUP:
                continue
            cost, group, members = min(self._new_group(row), self._join_group(row), key=lambda option: option[0])
            if queue and cost > queue[0][0]:
                heapq.heappush(queue, (cost, row))
            elif np.isfinite(cost):
                self._groups[members] = group
                self._can_join[:, group] = True
                self._can_join[self._patients[self._groups == group], group] = False
        return self._groups

    def _new_group(self, row: int) -> tuple[float, int, list[int]]:
        """The cost, number and members of a new group of `row` and the nearest free rows of other patients.

        The cost is the mean squared distance to those rows.
        """
        distances, edges = np.where(self._groups == NO_GROUP, self._distances[row], np.inf), self._edges
        by_patient = np.minimum.reduceat(distances, edges[:-1]).astype(float)
        by_patient[self._patients[row]] = np.inf
        nearest = np.argsort(by_patient, kind="stable")[: self._size - 1]
        others = [edges[patient] + distances[edges[patient] : edges[patient + 1]].argmin() for patient in nearest]
        return by_patient[nearest].mean(), row, [row, *others]

    def _join_group(self, row: int) -> tuple[float, int, list[int]]:
        """The same for adding `row` to the nearest group that lacks its patient."""
        distances = np.where(self._can_join[self._patients[row]], self._distances[row], np.inf)
        return JOINING_PENALTY * float(distances.min()), int(distances.argmin()), [row]
