"""Figures by group of patients, and each site's number of examples in each group.

The groups of all columns lie along one axis, and each column ends with a place for the examples that are in none.
Groups get proportions and no histogram of scores, which would tie a single example's score to its sex or age.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from fedcore.analyses.census.groups import Grouping
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.pooling import Pooled
from fedcore.analyses.evaluation.small_classes import secure
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.bus.codec import MalformedError
from fedcore.core.values import Array, Value
from fedcore.data.manifest import SPLITS, Example
from fedcore.data.patients import patient_numbers
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import RATES, Cases
from fedcore.problems.patients import Moments, count_patients, moments_of_ratio
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import R, Task, task

OF_CLASSES = ("accuracy", *RATES)  # the rates only for a positive class, or over all of several labels
OF_VALUES = ("mae", "bias")
MAX_NAMED = 3  # withheld groups in the name of the one that they form together
ByGroup = dict[str, dict[str, list[Moments]]]  # by column and group, for each figure. A withheld one is all 0.


class GroupSums(Value):
    moments: Array  # (groups, figures, the fields of Moments)


class GroupCounts(Value):
    """The examples in each group, by column. A count is 0 where a site's policy withholds it."""

    groupings: list[Grouping]
    pooled: dict[str, dict[str, int]]
    by_site: dict[str, dict[str, dict[str, int]]] | None


class _ByGroup(Task[R]):
    work: ClassVar[str] = "evaluate"
    groupings: list[Grouping]

    def columns_read(self) -> list[str]:
        return [grouping.column for grouping in self.groupings]

    @property
    def size(self) -> int:
        return sum(len(grouping.names) + 1 for grouping in self.groupings)


@task("CountGroups")
class CountGroups(_ByGroup[Counts]):
    """The number of examples in each group leaves, unless it has too few patients or would give away one that has."""

    classes: list[str]

    def run(self, site: Site) -> Counts:
        members = _members(self.groupings, examples := site.data.examples(*SPLITS, classes=self.classes))
        patients = count_patients(members, np.array(patient_numbers(examples)))
        return Counts(counts=members.sum(axis=0) * publishable(self.groupings, patients[:, None], site.least_patients))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros(self.size, np.int64))


@task("CountGroupPatients")
class CountGroupPatients(_ByGroup[Counts]):
    """The patients in each group leave, only in a secure sum. With `shown`, those groups' patients of each class do."""

    test: Evaluate
    shown: Array | None = None

    def reads_small_groups(self) -> bool:
        return True

    def run(self, site: Site) -> Counts:
        examples, cases = self.test.cases(site)
        members, sides = _members(self.groupings, examples), cases.sides(self.test.model.card.positive)
        if self.shown is None or sides is None:
            return Counts(counts=count_patients(members, cases.patients)[:, None])
        return Counts(counts=_patients_by_side(self.groupings, members, self.shown, sides, cases.patients))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((self.size, 1 if self.shown is None else 2), np.int64))


@task("EvaluateGroups")
class EvaluateGroups(_ByGroup[GroupSums]):
    """Each group's right answers or errors leave as sums. Outside a secure sum, small groups are left out."""

    test: Evaluate
    # For each group: whether it has enough patients at all sites together, and whether its classes have too.
    shown: Array | None = None

    def reads_small_groups(self) -> bool:
        return self.shown is not None or self.test.reads_small_groups()

    def run(self, site: Site) -> GroupSums:
        positive = self.test.model.card.positive
        return group_sums(self.groupings, *self.test.cases(site), positive, site.least_patients, self.shown)

    def zero(self) -> GroupSums:
        figures = figures_of(self.test.model.card.task)
        return GroupSums(moments=np.zeros((self.size, len(figures), len(Moments._fields))))

    def validate_reply(self, reply: GroupSums) -> None:
        """Only a bias has a sign, in its total and in that total's product with the trials."""
        is_bias = np.array(figures_of(self.test.model.card.task)) == "bias"
        is_signed = is_bias[:, None] & np.isin(Moments._fields, ("hits", "hits_by_trials"))
        trials = reply.moments[..., Moments._fields.index("trials")]
        if (reply.moments[:, ~is_signed] < 0).any() or (trials != trials.round()).any():
            raise MalformedError("Its groups' counts are not counts.")


def figures_of(task: str) -> tuple[str, ...]:
    return {"regression": OF_VALUES, "segmentation": ("dice",)}.get(task, OF_CLASSES)


def group_sums(
    groupings: list[Grouping],
    examples: Sequence[Example],
    cases: Cases,
    positive: int | None,
    least: int = 1,
    shown: np.ndarray | None = None,
) -> GroupSums:
    """The sums of the `shown` figures, or else of those that have `least` patients among these examples."""
    members, sides = _members(groupings, examples), cases.sides(positive)
    if shown is None:
        whole = publishable(groupings, count_patients(members, cases.patients)[:, None], least)
        by_class = None if sides is None else _patients_by_side(groupings, members, whole, sides, cases.patients)
        shown = _shown(groupings, whole, by_class, least)
    else:  # the total less the shown groups gives the others together anyway, so they get figures too
        members, shown = _with_rest(groupings, members, shown[:, 0]), shown.copy()
        for _, places in _places(groupings):
            shown[places.stop - 1] = (shown[places][:-1] == shown[places][:-1, :1]).all(axis=0)
    moments = []
    for name, (hits, trials) in cases.ratios(positive).items():
        counted = members & shown[:, int(name in RATES)].astype(bool)
        moments.append(moments_of_ratio(hits[:, None] * counted, trials[:, None] * counted, cases.patients))
    return GroupSums(moments=np.stack(moments, axis=1).astype(float))


def publishable(groupings: list[Grouping], patients: np.ndarray, least: int) -> np.ndarray:
    """Which groups may have figures, from their numbers of `patients` as (groups, classes).

    Subtracting the published groups from the total gives the withheld ones together. So while those have too few
    patients, the smallest published group is withheld too (complementary suppression).
    """

    def is_small(counts: np.ndarray) -> np.ndarray:
        return (counts > 0) & (counts < least)

    shown = np.asarray(patients.any(axis=1) & ~is_small(patients).any(axis=1))
    for _, places in _places(groupings):
        own, counts = shown[places], patients[places]
        own[-1] = False
        # A patient may be in several groups, so the largest count is all that the others surely have together.
        while (lacking := is_small(counts[~own].max(axis=0))).any() and (able := own & counts[:, lacking].any(1)).any():
            own[np.flatnonzero(able)[counts[able].sum(axis=1).argmin()]] = False
    return shown


def by_group(groupings: list[Grouping], sums: GroupSums, spread: float = 1) -> ByGroup:
    """Names the sums. Withheld groups also form one together, with a name such as "f or x or not given".

    `spread` turns a number's standard units into its own.
    """
    scaled = sums.moments * np.array(Moments(spread, 1, spread**2, spread, 1, 1))
    rows = [[_with_whole_counts(Moments(*moments)) for moments in figures] for figures in scaled.tolist()]
    found = {}
    for grouping, places in _places(groupings):
        *named, rest = rows[places]
        groups = found[grouping.column] = dict(zip(grouping.names, named, strict=True))
        if rest[0].trials and (hidden := [name for name, figures in groups.items() if not figures[0].trials]):
            groups[" or ".join([*(hidden if len(hidden) <= MAX_NAMED else ["any other"]), "not given"])] = rest
    return found


async def evaluate_groups(pooled: Pooled, census: Census, groupings: list[Grouping]) -> ByGroup | None:
    """The pooled figures by group, or None if a site is lost.

    A group that is small at a site counts only through a secure sum, where there can be one.
    """
    fed, test, key, shown = pooled.fed, pooled.test, f"{pooled.key}.groups", None
    card, least = test.model.card, max(census.sites[site].least_group for site in fed.sites)
    if least > 1 and (masked := secure(fed)):
        fed, count = masked, CountGroupPatients(groupings=groupings, test=test)
        if not (patients := await fed.sum_of_all(f"{key}-patients", count)):
            return None
        whole, by_class = publishable(groupings, patients.counts, least), None
        if card.positive is not None or card.task == "multilabel":
            by_class = await fed.sum_of_all(f"{key}-classes", count.model_copy(update={"shown": whole}))
        shown = _shown(groupings, whole, by_class.counts if by_class else None, least)
    sums = await fed.sum_of_all(key, EvaluateGroups(groupings=groupings, test=test, shown=shown))
    return by_group(groupings, sums, problem_of(card).scale.spread) if sums else None


async def count_groups(fed: Federation, census: Census, groupings: list[Grouping]) -> GroupCounts:
    def named(reply: Counts) -> dict[str, dict[str, int]]:
        return {
            one.column: dict(zip(one.names, reply.counts[at].tolist(), strict=False)) for one, at in _places(groupings)
        }

    total, by_site = await fed.itemise("groups", CountGroups(groupings=groupings, classes=census.classes))
    return GroupCounts(
        groupings=groupings,
        pooled=named(total),
        by_site=by_site and {site: named(own) for site, own in by_site.items()},
    )


def _with_whole_counts(moments: Moments) -> Moments:
    return moments._replace(
        **{name: round(getattr(moments, name)) for name in ("trials", "trials_squared", "patients")}
    )


def _shown(groupings: list[Grouping], whole: np.ndarray, by_class: np.ndarray | None, least: int) -> np.ndarray:
    """For each group, whether its overall figures may be shown and whether its rates may, as (groups, 2)."""
    return np.stack([whole, whole & (False if by_class is None else publishable(groupings, by_class, least))], axis=1)


def _patients_by_side(
    groupings: list[Grouping], members: np.ndarray, shown: np.ndarray, sides: np.ndarray, patients: np.ndarray
) -> np.ndarray:
    """Each group's negative and positive patients. The groups that are not `shown` count as each column's rest."""
    return count_patients(_with_rest(groupings, members, shown)[..., None] & sides[:, None], patients)


def _with_rest(groupings: list[Grouping], members: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Moves the examples of the groups that are not `shown` to each column's last place."""
    members = members & shown.astype(bool)
    for _, places in _places(groupings):
        members[:, places.stop - 1] = ~members[:, places][:, :-1].any(axis=1)
    return members


def _members(groupings: list[Grouping], examples: Sequence[Example]) -> np.ndarray:
    """Whether each example is in each group, as (examples, groups)."""
    return np.hstack([one.places(examples)[:, None] == np.arange(len(one.names) + 1) for one in groupings])


def _places(groupings: list[Grouping]) -> Iterator[tuple[Grouping, slice]]:
    """Each column, with its slice of the axis of groups."""
    start = 0
    for grouping in groupings:
        yield grouping, slice(start, start := start + len(grouping.names) + 1)
