"""A site's policy: what its owner allows. The site enforces it whatever the hub asks."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from pydantic import Field

from fedcore.core.errors import listing
from fedcore.protocol.disclosures import EXEMPT, RefusalError, Work, models_in
from fedcore.protocol.tasks import Task
from fedcore.spec.privacy import MAX_SECAGG_SITES, Consent
from fedcore.spec.sections import Section


class Policy(Section):
    approval: bool = True
    """Must each run wait for `fedcore site approve`?"""
    consent: list[Consent] = Field(default=[])
    """Standing [consent](../how-to/run-a-site.md#consent) for every run, to single `updates` and to `gradients` on a
    few examples."""
    submitters: list[str] | None = None
    """The fingerprints of those whose runs it takes. By default, anyone's."""
    datasets: list[str] | None = None
    """Those that may be used. By default, all."""
    tasks: list[Work] | None = None
    """The [kinds of work](../how-to/run-a-site.md#the-audit-log) that it does. By default, all."""
    models: list[str] | None = None
    """Names of the classifiers, foundation models and plugins that it runs, in which `*` stands for anything. The hub
    sends an `hf:` model's config, so to allow one is to allow any architecture that transformers has."""
    thumbnails: bool = False
    """May pixels leave, and may an error quote a file's name?"""
    least_group: int = Field(3, ge=1)
    """The fewest patients in a class, sample or group that a figure rests on. An image with no patient is one."""
    secure_aggregation: bool = False
    """Must a run have `secureAggregation: true`, which hides this site's figures too?"""
    least_sites: int = Field(2, ge=2, le=MAX_SECAGG_SITES)
    """The lowest threshold of a secure sum that it joins."""
    epsilon: float | None = Field(None, gt=0)
    """A privacy budget for each dataset's name, over all runs. It requires noise at `level: record`."""
    delta: float = Field(1e-5, ge=1e-30, lt=1)
    """The budget's δ."""
    outside_budget: list[Work] = Field(default=["evaluate"])
    """With `epsilon`: the kinds that may leave without noise. Concepts need `concepts` here."""
    most_queries: int = Field(1000, ge=0)
    """The most provenance queries that it answers about one run's model, where it keeps its own updates."""
    most_gigabytes: float = Field(4.0, gt=0)
    """The largest task that it fetches."""

    def allows_dataset(self, name: str) -> bool:
        return self.datasets is None or name in self.datasets

    def check(self, task: Task[Any], is_masked: bool) -> None:
        """Raises RefusalError if the policy does not allow the task."""
        is_noised = (noise := task.noise_asked()) is not None and noise.level == "record"
        self.check_work(task.work, models_in(task), is_masked or task.allow_unmasked, is_noised)

    def check_work(self, work: str, models: Iterable[str], meets_secagg: bool, is_noised: bool) -> None:
        """Raises RefusalError if the policy does not allow this kind of work, with these models and protections."""
        if work == "thumbnails" and not self.thumbnails:
            raise RefusalError("Its policy does not allow thumbnails.")
        if not (self.tasks is None or work in (*self.tasks, *EXEMPT)):
            raise RefusalError(f'Its policy does not allow "{work}" tasks, only: {_allowed(self.tasks)}.')
        for model in models if self.models is not None else ():
            if not any(fnmatchcase(model, pattern) for pattern in self.models or ()):
                raise RefusalError(f"Its policy does not allow the model {model:.200}, only: {_allowed(self.models)}.")
        if self.secure_aggregation and not meets_secagg:
            raise RefusalError('Its policy requires secure aggregation. Set "secureAggregation: true" in spec.privacy.')
        if self.epsilon and not (is_noised or work in (*self.outside_budget, *EXEMPT)):
            advice = 'Set spec.privacy.noiseMultiplier, with "level: record".'
            raise RefusalError(
                f'Its policy has a privacy budget, and does not allow "{work}" tasks outside it. '
                + (advice if work in ("train", "clusters") else "The site can list them under outsideBudget.")
            )


SIMULATION_POLICY = Policy(  # for simulations, in which one person owns all sites' data
    approval=False,
    consent=["updates", "gradients"],
    thumbnails=True,
    least_group=1,
    most_queries=10**9,
    most_gigabytes=1000,
)


def _allowed(names: Iterable[str] | None) -> str:
    return listing(names or (), at_most=10) or "none"
