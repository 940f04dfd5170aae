"""A site's privacy budget when spent.jsonl has lost its end."""

from types import SimpleNamespace

import pytest

from fedcore.bus.codec import encode
from fedcore.core.errors import DataError
from fedcore.protocol.disclosures import RefusalError
from fedcore.protocol.tasks import Queries
from fedcore.site.audit_log import audit_log
from fedcore.site.budget import Budget
from fedcore.site.egress import Egress
from fedcore.site.policy import Policy
from fedcore.spec.privacy import Spend
from tests.site.test_approval import ASSIGNMENT

POLICY = Policy(most_queries=10)


def send(records, step, cost):
    """As a worker that has just started."""
    task = SimpleNamespace(work="provenance", cost=lambda _: cost, noise_asked=lambda: None)
    assignment = ASSIGNMENT.model_copy(update={"step": step, "most_bytes": 100})
    Egress(POLICY, records).release(assignment, task, None, encode(1))


def queries(count):
    return Queries(run="r", count=count)


def assert_left(records, count):
    (budget := Budget(records, POLICY)).check("data", queries(count))
    with pytest.raises(RefusalError):
        budget.check("data", queries(count + 1))


def test_no_charge_is_forgotten_wherever_the_file_is_cut(tmp_path):
    for step in "abc":
        send(tmp_path, step, queries(2))
    whole = (file := tmp_path / "spent.jsonl").read_bytes()
    for length in range(len(whole) + 1):
        file.write_bytes(whole[:length])
        assert_left(tmp_path, 4)


def test_recovered_charges_outlast_the_audit_log(tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.site.budget.epsilon_of", lambda spends, _: sum(spend.steps for spend in spends))
    send(tmp_path, "a", Spend(noise_multiplier=1, steps=7))
    (tmp_path / "spent.jsonl").unlink()
    send(tmp_path, "b", Spend(noise_multiplier=1, steps=1))
    (tmp_path / "audit.jsonl").unlink()
    assert Budget(tmp_path, POLICY).epsilons() == {"data": 8}


@pytest.mark.parametrize(("file", "damage"), [("spent.jsonl", '{"format":1,"data'), ("audit.jsonl", "{}\n")])
def test_a_torn_charge_that_was_never_sent_and_a_damaged_audit_line_are_harmless(tmp_path, file, damage):
    send(tmp_path, "a", queries(2))
    with (tmp_path / file).open("a") as stream:
        stream.write(damage)
    send(tmp_path, "b", queries(3))
    assert_left(tmp_path, 5)


def test_a_lost_charge_whose_cost_was_not_logged_stops_the_spending(tmp_path):
    send(tmp_path, "a", None)
    (line,) = log = audit_log(tmp_path)
    log.append(line.model_copy(update={"noise": "record"}))  # as fedcore 0.1.0 logged a reply that it had charged
    with pytest.raises(DataError, match="lacks the charge"):
        send(tmp_path, "b", queries(1))
