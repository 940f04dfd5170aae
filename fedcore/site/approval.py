"""Run approval: a site works only for runs that an allowed submitter has signed and that its owner has approved.

A proposal is stored as it first arrived, so the hub cannot change it between the owner's review and the first task.
Every task is then checked against it.
"""

import getpass
import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import structlog
from pydantic import Field, ValidationError

from fedcore.bus.messages import Assignment, Proposal
from fedcore.bus.subjects import token
from fedcore.core.errors import DamagedFileError, DataError, FedcoreError
from fedcore.core.files import DIGEST, json_with_digest, read_checked_json, write_private
from fedcore.protocol.disclosures import (
    EXEMPT,
    RefusalError,
    asks_of,
    experiment_in,
    lack_of_consent,
    models_in,
    queried_run,
)
from fedcore.protocol.tasks import Task
from fedcore.site.audit_log import AppendOnlyLog
from fedcore.site.policy import Policy
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import Consent
from fedcore.spec.sections import Section
from fedcore.spec.sweep import runs_listed_in, siblings_of
from fedcore.spec.train import TrainSpec

MAX_REMEMBERED = 16  # proposals in memory

log = structlog.get_logger()


class Decision(Section):
    """One line of decisions.jsonl: the owner's approval or refusal of a run."""

    format: Literal[1] = 1
    time: datetime
    by: str  # the account on this machine
    run: str
    experiment: str
    is_approved: bool
    consents: list[Consent] = Field(default_factory=list)  # given with it, for this run alone


def account() -> str:
    """The account on this machine that a decision is recorded under."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"


class Approvals:
    """The proposals that a site has received and its owner's decisions, on disk."""

    def __init__(self, records: Path) -> None:
        self._folder, self._decisions = records / "proposals.d", AppendOnlyLog(Decision, records / "decisions.jsonl")

    def proposal(self, run: str) -> Proposal | None:
        return _read(path) if (path := self._path(run)).exists() else None

    def proposals(self) -> list[Proposal]:
        """All stored proposals, the oldest first."""
        return [_read(path) for path in sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime)]

    def keep(self, proposal: Proposal) -> None:
        write_private(self._path(proposal.run), json_with_digest(proposal.model_dump(mode="json")))

    def forget(self, run: str) -> None:
        """Deletes the proposal of a run that has ended, unless the owner decided on it."""
        if self.decision(run) is None:
            self._path(run).unlink(missing_ok=True)

    def decision(self, run: str) -> Decision | None:
        """The owner's latest decision on a run or on another of its sweep, which overrides earlier ones."""
        proposal = self.proposal(run)
        for one in reversed(list(self._decisions)):
            if one.run == run or (proposal and self._covers(one, proposal)):
                return one
        return None

    def _covers(self, decision: Decision, other: Proposal) -> bool:
        """Whether a decision holds for `other` too: that is a run of the same sweep, and not a repeat of one."""
        if decision.experiment not in _sweep_of(other):
            return False
        if (decided := self.proposal(decision.run)) is None or not _lists(decided, other):
            return False
        alike = (
            one for one in self.proposals() if (one.experiment, _key_of(one)) == (other.experiment, _key_of(other))
        )
        return next(alike).run == other.run

    def decide(self, run: str, experiment: str, is_approved: bool, by: str, consents: Iterable[Consent] = ()) -> None:
        time = datetime.now(UTC).replace(microsecond=0)
        given = sorted(set(consents)) if is_approved else []
        decision = Decision(time=time, by=by, run=run, experiment=experiment, is_approved=is_approved, consents=given)
        self._decisions.append(decision)

    def _path(self, run: str) -> Path:
        return self._folder / f"{token(run)}.json"


class RunApproval:
    """Enforces the policy's `approval`, `submitters` and `consent` on each task."""

    def __init__(self, policy: Policy, records: Path) -> None:
        self._policy, self._approvals = policy, Approvals(records)
        self._recent: dict[str, Proposal] = {}
        self._held: set[str] = set()

    def proposal(self, run: str) -> Proposal | None:
        recent = self._recent.get(run)
        if not self._policy.approval:
            return recent
        return self._approvals.proposal(run) or (recent if recent and self._is_covered(recent) else None)

    def receive(self, proposal: Proposal) -> None:
        self._recent = dict([*self._recent.items(), (proposal.run, proposal)][-MAX_REMEMBERED:])
        if self._policy.approval and self._has_allowed_submitter(proposal) and not self._is_covered(proposal):
            self._approvals.keep(proposal)

    def holds(self, run: str) -> bool:
        """Whether a run awaits the owner's decision. Until then the site sends no reply for it, not even an error."""
        if not (self._policy.approval and self._approvals.proposal(run)) or self._approvals.decision(run):
            return False
        if run not in self._held:
            log.warning('a run waits for "fedcore site approve"', run=run)
        self._held.add(run)
        return True

    def held(self) -> list[str]:
        self._held = {run for run in self._held if self.holds(run)}
        return sorted(self._held)

    def forget(self, run: str) -> None:
        self._approvals.forget(run)

    def consents(self, run: str) -> frozenset[Consent]:
        """The policy's standing consents, and those of the latest decision on this run."""
        decision = self._approvals.decision(run) if self._policy.approval else None
        return frozenset([*self._policy.consent, *(decision.consents if decision else ())])

    def check(self, assignment: Assignment, task: Task[Any]) -> None:
        """Raises RefusalError unless the run is allowed, the task is as proposed, and any consent has been given."""
        self._check_admitted(assignment, task)
        needed = task.consent_needed(is_masked=assignment.masking is not None)
        if needed and needed not in self.consents(assignment.run):
            raise RefusalError(lack_of_consent(needed, assignment.run))

    def _check_admitted(self, assignment: Assignment, task: Task[Any]) -> None:
        policy, run = self._policy, assignment.run
        if not (policy.approval or policy.submitters is not None):
            return
        if (proposal := self.proposal(run) or self._recent.get(run)) is None:
            raise RefusalError("Its policy needs to know what a run is, and this hub does not say. Upgrade the hub.")
        if not self._has_allowed_submitter(proposal):
            raise RefusalError("Its policy allows only certain submitters, and none of them has signed this run.")
        if policy.approval and not (self._is_approved(run) or self._is_covered(proposal)):
            raise RefusalError("Its owner has refused this run.")
        spec = experiment_in(proposal).spec
        earlier = spec.goes_on_from.run if spec.goes_on_from else None
        if task.run_asked_about() not in ([about] if (about := queried_run(proposal)) else [None, run, earlier]):
            raise RefusalError("The task is not about the run that was proposed.")
        _check_as_proposed(spec, assignment, task)

    def _is_approved(self, run: str) -> bool:
        return bool((decision := self._approvals.decision(run)) and decision.is_approved)

    def _is_covered(self, query: Proposal) -> bool:
        """Whether this is a query about an approved run, from that run's submitter. The approval covers those."""
        with suppress(FedcoreError):  # an Experiment that cannot be read is left to the owner
            if (about := queried_run(query)) and self._is_approved(about) and not self._approvals.decision(query.run):
                approved = self._approvals.proposal(about)
                return approved is not None and _key_of(approved) == _key_of(query)
        return False

    def _has_allowed_submitter(self, proposal: Proposal) -> bool:
        allowed = self._policy.submitters
        return allowed is None or (proposal.signer is not None and proposal.signer.fingerprint in allowed)


def _check_as_proposed(spec: Spec, assignment: Assignment, task: Task[Any]) -> None:
    """Refuses a task that would disclose more, or train with other code, than the proposed Experiment says."""
    asks, noise, privacy = asks_of(spec), task.noise_asked(), spec.privacy
    min_noise = next((ask.noise for work, ask in asks.items() if work == task.work), 0)
    named = {model for ask in asks.values() for model in ask.models}
    recipes = [part for _, part in task if isinstance(part, TrainSpec)]
    columns, proposed = task.columns_read(), spec.evaluation.groups
    for differs, what in [
        (assignment.dataset != spec.dataset or assignment.classes != spec.classes, "other data"),
        (assignment.problem != spec.task, "other labels"),
        (assignment.fold and assignment.fold.of != spec.evaluation.folds, "other splits"),
        (task.work not in (*asks, *EXEMPT), f'"{task.work}" work'),
        (proposed is not None and (columns is None or not set(columns) <= set(proposed)), "other groups of patients"),
        (not spec.model.weights and not named.issuperset(models_in(task)), "another model"),
        (not all(_is_proposed(recipe, spec) for recipe in recipes), "another strategy or trainer"),
        (not set(getattr(task, "metrics", ())) <= set(spec.evaluation.metrics or ()), "another metric"),
        (privacy.secure_aggregation and not (assignment.masking or task.allow_unmasked), "a reply without masks"),
        (min_noise and not (noise and noise.level == privacy.level and noise.multiplier >= min_noise), "less noise"),
        (privacy.noise_multiplier and task.consent_needed(is_masked=True), "gradients without noise"),
    ]:
        if differs:
            raise RefusalError(f"The task asks for {what}, which is not in the Experiment that was proposed.")


def _is_proposed(recipe: TrainSpec, spec: Spec) -> bool:
    """Whether a task's recipe names the proposed code and strategy. Baselines train with FedAvg."""
    if not (train := spec.train) or recipe.own_code != train.own_code:
        return False
    return recipe.strategy == train.strategy or (recipe.strategy == "fedavg" and bool(spec.evaluation.baselines))


def _read(path: Path) -> Proposal:
    try:
        return Proposal.model_validate({key: part for key, part in read_checked_json(path).items() if key != DIGEST})
    except (DamagedFileError, ValidationError):
        raise DataError(f"{path} is damaged, or from a newer fedcore. Restore the file, or upgrade fedcore.") from None


@lru_cache(MAX_REMEMBERED)  # every task asks for its run's decision, and an Experiment is slow to parse
def _sweep_of(proposal: Proposal) -> frozenset[str]:
    """The names of the runs of a proposal's sweep. There are none if its Experiment cannot be read."""
    with suppress(FedcoreError):
        return frozenset(runs_listed_in(experiment_in(proposal)))
    return frozenset()


@lru_cache(MAX_REMEMBERED)
def _lists(decided: Proposal, other: Proposal) -> bool:
    """Whether the sweep of `decided` lists exactly `other`, with the same submitter and the same uploaded files."""
    if (_key_of(decided), decided.upload) != (_key_of(other), other.upload):
        return False
    return siblings_of(experiment_in(decided)).get(other.name) == experiment_in(other)


def _key_of(proposal: Proposal) -> str | None:
    return signer.key if (signer := proposal.signer) else None
