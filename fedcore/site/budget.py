"""A site's privacy budgets: the ε spent on each dataset, and the queries answered about each run's model.

Spending lasts across runs and is never rolled back. A reply is charged by its digest, so sending it again is free.
The audit log repeats each charge, so one that is cut off the end of spent.jsonl is recovered from there.
"""

from functools import cached_property
from pathlib import Path
from typing import Literal

from fedcore.core.errors import DataError
from fedcore.privacy.accountant import epsilon_of
from fedcore.protocol.disclosures import RefusalError
from fedcore.protocol.tasks import Cost, Queries
from fedcore.site.audit_log import AppendOnlyLog, audit_log
from fedcore.site.policy import Policy
from fedcore.spec.privacy import Spend
from fedcore.spec.sections import Section


class Charge(Section):
    format: Literal[1] = 1
    dataset: str
    reply: str  # its `reply_key`
    cost: Cost


def reply_key(run: str, step: str, digest: str) -> str:
    return f"{run} {step} {digest}"


class Budget:
    def __init__(self, records: Path, policy: Policy) -> None:
        self._records, self._policy = records, policy
        self._log = AppendOnlyLog(Charge, records / "spent.jsonl")
        self._recovered: list[Charge] = []  # from the audit log, and not yet written back

    def epsilons(self) -> dict[str, float]:
        """The ε spent on each dataset, at the policy's δ."""
        datasets = sorted({charge.dataset for charge in self._charges.values() if isinstance(charge.cost, Spend)})
        return {dataset: self.epsilon_with(dataset, []) for dataset in datasets}

    def epsilon_with(self, dataset: str, more: list[Spend]) -> float:
        return epsilon_of([*self._spends(dataset), *more], self._policy.delta)

    def check(self, dataset: str, cost: Cost) -> None:
        """Raises RefusalError if the cost would exceed the policy's `epsilon` or `mostQueries`."""
        policy = self._policy
        if isinstance(cost, Queries):
            costs = (charge.cost for charge in self._charges.values())
            asked = sum(earlier.count for earlier in costs if isinstance(earlier, Queries) and earlier.run == cost.run)
            if asked + cost.count > policy.most_queries:
                raise RefusalError(
                    f"Its policy allows {policy.most_queries:,} queries about a run's model. It has answered "
                    f"{asked:,}, and this has {cost.count:,} more. The site can raise mostQueries."
                )
        elif policy.epsilon and (then := self.epsilon_with(dataset, [cost])) > policy.epsilon:
            raise RefusalError(
                f"Its policy allows ε = {policy.epsilon:g} on this dataset, over all runs, and this task would bring "
                f"it to {then:,.2f}. Train for fewer rounds, or raise spec.privacy.noiseMultiplier."
            )

    def charge(self, dataset: str, reply: str, cost: Cost) -> None:
        if reply not in self._charges:
            self.check(dataset, cost)
            self._log.append(charge := Charge(dataset=dataset, reply=reply, cost=cost))
            self._charges[reply] = charge
        while self._recovered:  # only here, as the commands that show a budget must not write beside the worker
            self._log.append(self._recovered[-1])
            self._recovered.pop()

    @cached_property
    def _charges(self) -> dict[str, Charge]:
        """All charges, by their replies' keys, with any that spent.jsonl has lost recovered from the audit log.

        A reply is charged before it is logged, so a logged one that has no charge shows that lines were lost.
        """
        charges = {charge.reply: charge for charge in self._log}
        for sent in audit_log(self._records).lines(skip_damaged=True):
            if (reply := reply_key(sent.run, sent.step, sent.digest)) in charges:
                continue
            if sent.cost:
                charges[reply] = Charge(dataset=sent.dataset, reply=reply, cost=sent.cost)
                self._recovered.append(charges[reply])
            elif sent.noise == "record":
                raise DataError(
                    f"{self._records / 'spent.jsonl'} lacks the charge for a reply of {sent.time:%Y-%m-%d} in the "
                    "audit log. Restore the file, or rotate the audit log to go on without that charge."
                )
        return charges

    def _spends(self, dataset: str) -> list[Spend]:
        return [c.cost for c in self._charges.values() if c.dataset == dataset and isinstance(c.cost, Spend)]
