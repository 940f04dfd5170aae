"""Which of a run's replies go through the secure sum. It is decided once, from the census."""

from collections.abc import Iterator
from typing import Self

from fedcore.spec.conflicts import needs_of_single_updates
from fedcore.spec.experiment import Spec
from fedcore.values import Value


class Protection(Value):
    """The default is a plain run, in which the hub reads every reply."""

    masks_totals: bool = False  # does a sum other than the training updates' go through the secure sum?
    masks_updates: bool = False
    is_strict: bool = False  # are the figures by site hidden too?
    needs_consent: bool = False  # must a site that joins later have consented to single updates?

    @classmethod
    def asked_by(cls, spec: Spec) -> Self:
        """What holds until the census has been taken."""
        is_strict = bool(spec.privacy.secure_aggregation)
        return cls(masks_totals=is_strict, masks_updates=is_strict, is_strict=is_strict)


def reasons_for_single_updates(spec: Spec) -> Iterator[str]:
    """Why an Experiment cannot run without the sites' single updates, whichever sites take part."""
    if spec.privacy.secure_aggregation is False and (spec.train or spec.concepts):
        yield "privacy.secureAggregation is false"
    for field, need in needs_of_single_updates(spec):
        yield f"{field} {need}"
