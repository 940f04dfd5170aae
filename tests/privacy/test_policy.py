import json
from typing import Annotated, ClassVar

import numpy as np
import pytest
from opacus.accountants import RDPAccountant

from fedcore.analyses.census.tasks import CountImages
from fedcore.analyses.evaluation.tasks import Validate
from fedcore.analyses.provenance.site_scores import query_sites
from fedcore.bus.codec import encode
from fedcore.bus.site_side import Delivery
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, Value
from fedcore.models.contributions import OwnContribution, Query
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import Noise, Task, task
from fedcore.site.audit_log import audit_log
from fedcore.site.budget import Budget
from fedcore.site.config import WorkerSettings
from fedcore.site.policy import Policy
from tests.commands import fedcore
from tests.harness import asynchronous, eventually, federation
from tests.privacy.hubs import deployed
from tests.sites import model_of, train_task, write_splits
from tests.toys import SITES, Scale, computed

pytestmark = pytest.mark.usefixtures("_quick_redelivery")

ENOUGH = {"cat": 3, "dog": 3}
RECORD = Noise(level="record", multiplier=4, bound=0.5)


@task
class Noisy(Scale):
    work: ClassVar[str] = "clusters"
    noise: Noise = RECORD

    def noise_asked(self):
        return self.noise


class Groups(Value):
    sizes: Annotated[Array, GROUPS]


@task
class Careless(Task[Groups]):
    def run(self, site) -> Groups:
        return Groups(sizes=np.array([0, 7, 2]))


def opacus_epsilon(multiplier, steps):
    (accountant := RDPAccountant()).history = [(multiplier, 1.0, steps)]
    return accountant.get_epsilon(1e-5)


@pytest.fixture
def data(tmp_path):
    return write_splits(tmp_path / "data", train=ENOUGH | {"fox": 2}, val={"cat": 3, "dog": 1}, test=ENOUGH)


def validation():
    return Validate(model=model_of(), has_fixed_features=False)


@pytest.mark.parametrize(
    ("policy", "asked", "words"),
    [
        ({"datasets": ["other"]}, Scale, 'does not allow the dataset "data"'),
        ({"tasks": ["train"]}, validation, 'does not allow "evaluate" tasks, only: train'),
        ({"models": ["resnet*"]}, validation, "does not allow the model small_cnn, only: resnet*"),
        ({"secureAggregation": True}, validation, "requires secure aggregation"),
        ({"secureAggregation": True}, CountImages, "requires secure aggregation"),
        ({"epsilon": 8}, lambda: train_task(model_of()), 'does not allow "train" tasks outside it'),
        ({"epsilon": 8}, lambda: Noisy(noise=Noise(level="site", multiplier=9, bound=1)), "level: record"),
        ({"epsilon": 1, "consent": ["updates"]}, Noisy, "allows ε = 1 on this dataset"),
        ({"mostGigabytes": 1e-4}, validation, "allows tasks of 0.0001 GB"),
        ({}, Careless, "no figure on fewer than 3 patients"),
        ({"leastGroup": 4}, CountImages, "no class has them"),
    ],
)
@asynchronous
async def test_a_refusal_is_all_that_leaves_and_shows_in_the_status(nats_server, tmp_path, data, policy, asked, words):
    async with federation(nats_server, tmp_path, {"a": data, "b": data}, started=["b"]) as bed:
        await bed.start("a", policy=deployed(**policy))
        assert list(await bed.coordinator(quorum=1).collect("s", asked())) == ["b"]
        assert words in bed.run.status(0).sites["a"]
        assert [(one.kind, words in one.message) for one in bed.sent_by("a")] == [("error", True)]


@asynchronous
async def test_a_strict_site_answers_what_its_policy_allows(nats_server, tmp_path, data):
    strict = deployed(
        datasets=["data"], tasks=["evaluate"], models=["small_*"], secureAggregation=True, leastSites=3, epsilon=1
    )
    async with federation(nats_server, tmp_path, dict.fromkeys(SITES, data), started=[]) as bed:
        for site in SITES:
            await bed.start(site, policy=strict)
        with pytest.raises(
            FedcoreError, match="requires 3 sites in a secure sum, and this one could be revealed with 2"
        ):
            await bed.coordinator(privacy={"secureAggregation": True}).sum("two", validation())
        tally = await bed.coordinator(privacy={"secureAggregation": True, "threshold": 3}).sum("three", validation())
        assert tally.confusion.sum(axis=1).tolist() == [9, 0]  # the one dog of each is too few


@asynchronous
async def test_small_classes_are_left_out_and_the_hub_is_told_so(nats_server, tmp_path, data):
    async with federation(nats_server, tmp_path, {"a": data}, started=[]) as bed:
        await bed.start("a", policy=deployed())
        (held,) = (await bed.coordinator().collect("s", CountImages())).values()
        assert (held.images, held.withholds) == ({"train": ENOUGH, "val": {"cat": 3}, "test": ENOUGH}, True)


@asynchronous
async def test_an_old_run_cannot_open_a_dataset_that_is_no_longer_offered(nats_server, tmp_path, data):
    async with federation(nats_server, tmp_path, {"a": data}) as bed:
        await (fed := bed.coordinator()).collect("before", CountImages())
        await bed.stop("a")
        await bed.start("a", dataset="another")
        with pytest.raises(FedcoreError, match="does not offer the files that this run began with"):
            await fed.collect("after", CountImages())


@asynchronous
async def test_a_task_that_comes_again_draws_no_noise_and_spends_nothing(nats_server, tmp_path, monkeypatch):
    async def lose_the_acknowledgement(delivery):
        pass

    monkeypatch.setattr(Delivery, "finish", lose_the_acknowledgement)
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        async with bed.meanwhile(bed.coordinator().collect("s", Noisy())) as pending:
            await eventually(lambda: bed.sent_by("a"))
            await bed.stop("a")
            await bed.start("a")
            await eventually(lambda: len(bed.sent_by("a")) > 1)
            await bed.start("b")
            reply = (await pending)["a"]
        assert (reply.values.mean(), reply.values.std()) == pytest.approx((1, 2), abs=0.07)
        assert {(one.digest, one.noise) for one in bed.sent_by("a")} == {(encode(reply).digest, "record")}
        assert computed["a"] == 1
        assert Budget(tmp_path / "state/a", Policy()).epsilons() == {"data": pytest.approx(opacus_epsilon(4, 1))}


@asynchronous
async def test_the_budget_outlasts_a_restart_and_then_runs_out(nats_server, tmp_path, data):
    policy = deployed("updates", epsilon=opacus_epsilon(4, 2) + 0.01)
    async with federation(nats_server, tmp_path, {"a": data}, started=[]) as bed:
        for key in ("first", "second"):
            await bed.start("a", policy=policy)
            await bed.coordinator().sum(key, Noisy())
            await bed.stop("a")
        await bed.start("a", policy=policy)
        with pytest.raises(FedcoreError, match=f"would bring it to {opacus_epsilon(4, 3):.2f}"):
            await bed.coordinator().sum("third", Noisy())
        assert computed["a"] == 2


@pytest.mark.parametrize(("privacy", "deviation"), [({}, 0.02), ({"secureAggregation": True}, 0.02 * 1.5**0.5)])
@asynchronous
async def test_a_whole_site_is_clipped_and_the_sum_is_noised_once(nats_server, tmp_path, privacy, deviation):
    """Each site's 40,000 equal numbers are clipped to a norm of 2, and so to 0.01 each.

    In a secure sum any 2 of the 3 sites must add enough noise, so all three add 1.5 times the variance.
    """
    noisy = Noisy(noise=Noise(level="site", multiplier=0.01, bound=2))
    async with federation(nats_server, tmp_path, list(SITES)) as bed:
        total, replayed = [await bed.coordinator(privacy=privacy).sum("s", noisy) for _ in range(2)]
        assert (total.values.mean(), total.values.std()) == pytest.approx((0.03, deviation), rel=0.03)
        assert (total.values == replayed.values).all()


@asynchronous
async def test_the_audit_log_has_what_the_hub_got_and_survives_a_torn_line(nats_server, tmp_path):
    records = tmp_path / "state/a"
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        got = [(await bed.coordinator().collect("one", Scale()))["a"]]
        with (records / "audit.jsonl").open("a") as file:
            file.write('{"format":1,"ti')
        got += [(await bed.coordinator().collect("two", Noisy()))["a"]]
    listed = json.loads(fedcore("site", "audit", records, "--json").stdout)
    assert [(row["experiment"], row["step"], row["kind"], row["bytes"], row["digest"]) for row in listed] == [
        ("test", step, kind, encode(reply).size, encode(reply).digest)
        for step, kind, reply in zip(("one", "two"), ("other", "clusters"), got, strict=True)
    ]
    assert f"Spent on data, over all runs: ε = {opacus_epsilon(4, 1):.2f}" in fedcore("site", "audit", records).stdout

    (records / "audit.jsonl").write_text("{}\n")
    with pytest.raises(FedcoreError, match="line 1, is damaged"):
        list(audit_log(records))


@asynchronous
async def test_nothing_leaves_that_cannot_be_logged(nats_server, tmp_path):
    (tmp_path / "state/a/audit.jsonl").mkdir(parents=True)
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        with pytest.raises(FedcoreError, match="cannot write its audit log"):
            await bed.coordinator().sum("s", Scale())


@pytest.mark.parametrize("about", [{"format": 2}, {}])
def test_a_workers_settings_have_the_deployed_policy_and_format_1_is_refused(tmp_path, about):
    site = {"name": "a", "datasets": {}, "state": "s", "cache": "c"}
    login = {"url": "nats://127.0.0.1:1", "user": "a", "password": "b"}
    (path := tmp_path / "worker.json").write_text(json.dumps(about | {"sites": [{"login": login, "site": site}]}))
    policy = WorkerSettings.read(path).sites[0].site.policy
    assert (policy.approval, policy.consent, policy.thumbnails, policy.least_group) == (True, [], False, 3)
    path.write_text(json.dumps({"format": 1, "sites": [{"login": login, "site": site}]}))
    with pytest.raises(FedcoreError, match="format 1 is no longer read"):
        WorkerSettings.read(path)


@asynchronous
async def test_a_site_answers_only_so_many_queries_about_a_run(nats_server, tmp_path, data):
    OwnContribution(added=np.float32([1, 2]), credited=np.float32([3, 4])).save(tmp_path / "state/a", "earlier")
    query = Query(run="earlier", sites=["a"], gradients=np.eye(2, dtype=np.float32))
    async with federation(nats_server, tmp_path, {"a": data}, started=[]) as bed:
        await bed.start("a", policy=deployed("updates", mostQueries=3))
        first, second = [await query_sites(bed.coordinator(), key, query, is_credited=True) for key in "12"]
    assert (first.scores["a"].tolist(), second.scores) == ([3, 4], {})
    assert "It has answered 2, and this has 2 more" in second.reasons["a"]


@asynchronous
async def test_without_consent_the_answers_about_a_small_model_cannot_give_its_updates_away(
    nats_server, tmp_path, data
):
    """500 answers would be all of a model with 500 weights, and the policy's 1,000 queries would allow them."""
    account, unit = np.ones(500, np.float32), np.eye(500, dtype=np.float32)
    OwnContribution(added=account, credited=account).save(tmp_path / "state/a", "earlier")
    queries = {
        key: Query(run="earlier", sites=["a"], gradients=rows)
        for key, rows in {"1": unit[:50], "2": unit[50:51]}.items()
    }
    async with federation(nats_server, tmp_path, {"a": data}, started=[]) as bed:
        await bed.start("a", policy=deployed())
        tenth, more = [await query_sites(bed.coordinator(), key, query, True) for key, query in queries.items()]
    assert (len(tenth.scores["a"]), more.scores) == (50, {})
