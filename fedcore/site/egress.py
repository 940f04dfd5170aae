"""Egress control: every reply and every task's failure passes here before it leaves the site.

A reply is checked for small groups, noised, masked, charged to the privacy budget and written to the audit log, in that
order. docs/explanation/what-leaves-a-site.md also covers the messages that do not pass here.
"""

import errno
import math
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedcore.bus.codec import Encoded, MalformedError, encode
from fedcore.bus.messages import Assignment, Failure
from fedcore.core.errors import DataError, FedcoreError, InputError, OwnCodeError
from fedcore.core.values import Value
from fedcore.privacy.gaussian import clipped, noised
from fedcore.privacy.secagg.client import SecAggClient
from fedcore.privacy.secagg.pairwise import PairwiseClient
from fedcore.protocol.disclosures import RefusalError
from fedcore.protocol.site import Site
from fedcore.protocol.sums import check, smallest_group
from fedcore.protocol.tasks import MIN_SITES_FOR_SMALL_GROUPS, Task
from fedcore.site.audit_log import Release, audit_log
from fedcore.site.budget import Budget, reply_key
from fedcore.site.policy import Policy

DISK_IS_FULL = Failure(message="Its disk is full. Free some space.", may_pass=True)
CANNOT_LOG = Failure(message="It cannot write its audit log, and so sends nothing. Its own log says why.")


class Egress:
    def __init__(self, policy: Policy, records: Path) -> None:
        self._policy, self._budget, self._audit = policy, Budget(records, policy), audit_log(records)

    def check_envelope(self, assignment: Assignment) -> None:
        """Refuses a task for its dataset or its size, before its parameters are fetched."""
        if not self._policy.allows_dataset(assignment.dataset):
            raise RefusalError(f'Its policy does not allow the dataset "{assignment.dataset}".')
        if (size := assignment.parameters.size) > 1e9 * self._policy.most_gigabytes:
            raise RefusalError(
                f"Its policy allows tasks of {self._policy.most_gigabytes:g} GB, and this has {size / 1e9:,.1f}. "
                "Choose a smaller model, or the site can raise mostGigabytes."
            )

    def answer(self, assignment: Assignment, task: Task[Any], site: Site) -> Value:
        """Runs the task if the budget and the policy allow it, and returns its reply with any noise and masks."""
        if cost := task.cost(site):
            self._budget.check(assignment.dataset, cost)
        masking = assignment.masking
        client = PairwiseClient.at(site) if masking and masking.pairing else SecAggClient.at(site)
        threshold = client.threshold(masking) if masking else None
        if threshold and threshold < self._policy.least_sites:
            raise RefusalError(
                f"Its policy requires {self._policy.least_sites} sites in a secure sum, and this one could be "
                f'revealed with {threshold}. Raise spec.privacy.threshold, with "secureAggregation: true".'
            )
        if task.reads_small_groups() and len(set(masking.peers if masking else ())) < MIN_SITES_FOR_SMALL_GROUPS:
            raise RefusalError(
                f"Its policy lets groups of fewer than {self._policy.least_group} patients count only in a secure sum "
                f"of {MIN_SITES_FOR_SMALL_GROUPS} sites or more."
            )
        reply = task.run(site)
        # A plug-in counts examples and not patients, so its groups need enough examples to surely span enough patients.
        if smallest_group(reply) < (site.least_group if task.work == "other" else site.least_patients):
            raise RefusalError(f"Its policy allows no figure on fewer than {self._policy.least_group} patients.")
        reply = _with_noise(task, reply, threshold)
        if not masking:
            return reply
        _validate_before_masking(task, reply)
        return client.masked(masking, reply)

    def release(self, assignment: Assignment, task: Task[Any], site: Site, encoded: Encoded) -> Encoded:
        """Charges a reply to the budget and logs it. The reply may leave only once this has returned."""
        if encoded.size > assignment.most_bytes:
            raise FedcoreError(f"Its reply has {encoded.size:,} bytes, and its task allows {assignment.most_bytes:,}.")
        if cost := task.cost(site):
            self._budget.charge(assignment.dataset, reply_key(assignment.run, assignment.step, encoded.digest), cost)
        noise, is_masked = task.noise_asked(), assignment.masking is not None
        level = noise.level if noise and (noise.level == "record" or is_masked) else None
        self._log(assignment, encoded, kind=task.work, masked=is_masked, noise=level, cost=cost)
        return encoded

    def failure(self, assignment: Assignment, error: Exception) -> Failure:
        """The logged message that tells the hub of an error. If it cannot be logged, a fixed text replaces it."""
        failure = self._failure(error)
        with suppress(OSError):
            self._log(assignment, encode(failure), kind="error", message=failure.message)
            return failure
        return failure if failure == DISK_IS_FULL else CANNOT_LOG  # fixed texts, which say nothing of the data

    def _log(self, assignment: Assignment, sent: Encoded, **about: Any) -> None:
        place = assignment.model_dump(include={"run", "step", "dataset", "task"})
        time, name = datetime.now(UTC).replace(microsecond=0), assignment.experiment or ""
        self._audit.append(Release(time=time, experiment=name, bytes=sent.size, digest=sent.digest, **place, **about))

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, OwnCodeError):
            cause = self._failure(error.raised)
            return cause.model_copy(update={"message": f"{error.where} {cause.message}"})
        if isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory")):
            return Failure(message="It ran out of memory. Lower train.batchSize or model.imageSize.", may_pass=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DISK_IS_FULL
        message = self._redacted(error).encode(errors="replace").decode()  # a file's name need not be Unicode
        code = error.code if isinstance(error, FedcoreError) else None
        return Failure(message=message, bad_input=isinstance(error, InputError), code=code)

    def _redacted(self, error: BaseException) -> str:
        """An error's text, without file names or a library's message unless the policy allows thumbnails."""
        if isinstance(error, DataError) and self._policy.thumbnails:
            return f"It cannot read its data: {error}"
        if isinstance(error, DataError):
            return "It cannot read its data. Its own log says which file, and why."
        if isinstance(error, FedcoreError):
            return str(error)
        detail = f" ({error!s:.300})" if self._policy.thumbnails else ""  # a library's message may quote anything
        return f"It failed with {type(error).__name__}{detail}. Its own log has the details."


def _with_noise(task: Task[Any], reply: Value, threshold: int | None) -> Value:
    """Applies the Gaussian mechanism that the task asks for.

    Record-level noise is added here, unless the task has done so. Site-level noise belongs on the sum of clipped
    replies: the hub adds it, or in a secure sum each site adds a share.
    """
    if (noise := task.noise_asked()) is None:
        return reply
    if noise.level == "record":
        return reply if task.adds_its_own_noise else noised(reply, noise.std)
    reply = clipped(reply, noise.bound)
    return noised(reply, noise.std / math.sqrt(threshold)) if threshold else reply


def _validate_before_masking(task: Task[Any], reply: Value) -> None:
    """Makes the hub's checks at the site, as the hub cannot make them on a masked reply."""
    if (zero := task.zero()) is None:
        raise FedcoreError(f"{task.task_name} cannot be summed.")
    try:
        check(reply, zero)
        task.validate_reply(reply)
    except MalformedError as error:
        raise FedcoreError(f"It held its reply back. {error}") from None
