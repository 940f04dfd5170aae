"""The operator and a coordinator in the test's own process. No site comes, so a run waits for one."""

from asyncio import to_thread
from contextlib import asynccontextmanager

import pytest
from kubernetes import client, config
from structlog.testing import capture_logs

from fedcore.bus.messages import Failure, RunStatus
from fedcore.bus.streams import Storage
from fedcore.core.aio import alongside
from fedcore.core.errors import InputError
from fedcore.hub.client import HubClient
from fedcore.hub.coordinator import Coordinator
from fedcore.kube.api import ApiError, experiments_in
from fedcore.kube.operator import Operator, Reconciler
from fedcore.spec.experiment import Experiment
from tests.harness import asynchronous, eventually, federation

NO_FINALIZER = "patch", "experiment/test", "--type=merge", '-p={"metadata": {"finalizers": null}}'


class Bench:
    def __init__(self, bed, experiments):
        self.bed, self.experiments, self.control = bed, experiments, HubClient(bed.hub.js.with_retry_forever(False))

    def coordinator(self):
        return alongside(Coordinator(self.bed.hub.js, "one", Storage()).serve())

    def operator(self):
        return alongside(Operator(self.experiments, self.control).serve())

    async def reconcile(self):
        return await Reconciler(self.experiments, self.control).reconcile("test")

    async def request(self):
        return await self.control.runs.request("test")

    async def until(self, state):
        async def is_so():
            return (await self.control.find("test")).state == state

        await eventually(is_so)


@pytest.fixture
def bench(kube, nats_server, tmp_path):
    @asynccontextmanager
    async def opened():
        async with (
            federation(nats_server, tmp_path, []) as bed,
            experiments_in(kube.namespace, kube.kubeconfig("operator")) as experiments,
        ):
            yield Bench(bed, experiments)

    return opened


@asynchronous
async def test_a_run_is_submitted_suspended_resumed_and_removed(kube, bench):
    async with bench() as b, b.coordinator(), b.operator():
        await to_thread(kube.apply)
        first = await to_thread(kube.wait_for, "phase", "Waiting")
        assert "0 of 1 needed sites" in first["message"]
        assert first["run"] == (await b.request()).request.id

        await to_thread(kube.apply, suspend=True)
        await to_thread(kube.kubectl, "wait", "experiment/test", "--for=condition=Suspended", "--timeout=60s")
        assert (await b.control.find("test")).state == "Suspended"
        await to_thread(kube.apply)
        again = await to_thread(kube.wait_for, "phase", "Waiting")
        assert again["observedGeneration"] == 3
        assert again["conditions"][0]["lastTransitionTime"] == first["conditions"][0]["lastTransitionTime"]

        await to_thread(kube.kubectl, "delete", "experiment/test")
        assert await b.request() is None
        assert await b.bed.messages_in("KEPT") == 0
        await to_thread(kube.apply)
        assert (await to_thread(kube.wait_for, "phase", "Waiting"))["run"] != first["run"]
    told = [(event["type"], event["reason"]) for event in kube.events()]
    assert told[0] == ("Normal", "Submitted")
    assert told.index(("Warning", "Waiting")) < told.index(("Normal", "Suspended"))


@asynchronous
async def test_looking_again_writes_nothing_even_if_the_status_was_lost(kube, bench):
    kube.apply(suspend=True)
    async with bench() as b:
        status, requested, stored = await b.reconcile(), await b.request(), kube.get()
        assert requested.request.wish == "suspend"
        assert (await b.reconcile(), await b.request(), kube.get()) == (status, requested, stored)
        kube.kubectl("patch", "experiment/test", "--subresource=status", "--type=merge", '-p={"status": null}')
        assert (await b.reconcile()).run == status.run
        assert await b.request() == requested


@asynchronous
async def test_fields_that_do_not_fit_together_fail_with_the_fix(kube, bench):
    kube.apply(train={"proximalMu": 0.5})
    async with bench() as b:
        status = await b.reconcile()
        assert (status.phase, status.reason, await b.request()) == ("Failed", "Invalid", None)
        assert 'spec.train.proximalMu applies only with "strategy: fedprox"' in status.message


@asynchronous
async def test_a_failed_run_is_tried_again_only_when_its_spec_changes(kube, bench):
    kube.apply()
    async with bench() as b:
        await b.reconcile()
        sequence, request = await b.request()
        failed = RunStatus(request=sequence, state="Failed", failure=Failure(message="No model."))
        await b.control.runs.report(request.id, failed, 0)
        for _ in range(2):
            assert (await b.reconcile()).message == "No model."
        kube.apply(suspend=True)
        kube.apply(suspend=False)
        assert (await b.reconcile()).phase == "Pending"
        assert (await b.request()).sequence > sequence


@asynchronous
async def test_a_run_that_someone_submitted_by_hand_is_never_touched(kube, bench):
    kube.apply()
    async with bench() as b:
        copied = (await b.experiments.get("test")).request().experiment  # as a pulled run's folder has it
        await b.control.submit(Experiment.model_validate_json(copied))
        theirs = await b.request()
        assert (await b.reconcile()).reason == "NameTaken"
        kube.kubectl("delete", "experiment/test", "--wait=false")
        assert await b.reconcile() is None
        assert (await b.experiments.get("test"), await b.request()) == (None, theirs)


@asynchronous
async def test_deletion_waits_for_the_hub_and_a_forced_one_does_not_block_the_name(kube, bench):
    kube.apply()
    async with bench() as b:
        first = await b.reconcile()
        kube.kubectl("delete", "experiment/test", "--wait=false")
        assert [(await b.reconcile()).phase for _ in range(2)][-1] == "Cancelling"  # as no coordinator is up
        kube.kubectl(*NO_FINALIZER)
        kube.apply()
        async with b.coordinator(), b.operator():
            assert (await to_thread(kube.wait_for, "phase", "Waiting"))["run"] != first.run


@asynchronous
async def test_a_run_that_was_deleted_at_the_hub_is_not_run_again(kube, bench):
    kube.apply()
    async with bench() as b, b.coordinator():
        await b.reconcile()
        await b.control.set_desired_state("test", "cancel")
        await b.until("Cancelled")
        await b.control.delete("test")
        assert ((await b.reconcile()).reason, await b.request()) == ("Removed", None)


@asynchronous
async def test_an_absent_hub_shows_in_the_status(kube, bench, monkeypatch):
    monkeypatch.setattr("fedcore.bus.jetstream.COMMAND_TIMEOUT", 0.5)
    kube.apply()
    async with bench() as b:
        first = await b.reconcile()
        b.bed.processes.kill("nats-server")
        kube.apply(suspend=True)
        status = await b.reconcile()
        assert (status.reason, status.run, status.observed_generation) == ("HubUnavailable", first.run, 1)


@asynchronous
async def test_an_experiment_that_an_expired_watch_missed_is_run(kube, bench):
    kube.apply("early")
    async with bench() as b:
        changed_names = b.experiments.changed_names

        async def expiring_once():
            b.experiments.changed_names = changed_names
            async for name in changed_names():  # between the list and the watch
                kube.apply("late")
                kube.forget_history()
                yield name

        b.experiments.changed_names = expiring_once
        with capture_logs() as logs:
            async with b.operator():
                await to_thread(wait_for_late, kube)
    assert any("410" in record.get("reason", "") for record in logs)


def wait_for_late(kube):
    kube.kubectl("wait", "experiment/late", "--for=create", "--timeout=60s")
    kube.wait_for("phase", "Pending", "late")


@asynchronous
async def test_credentials_that_do_not_serve_are_named(kube, tmp_path):
    async with experiments_in("default", kube.kubeconfig("operator")) as experiments:
        with pytest.raises(ApiError, match=r"403.*operator-role.yaml"):
            await anext(experiments.changed_names())
    for content in (None, "", "a: [secret", "- a list", "clusters: 3"):
        if content is not None:
            await to_thread((tmp_path / "config").write_text, content)
        with pytest.raises(InputError, match=r"Cannot use .*config as a kubeconfig"):
            await experiments_in("default", tmp_path / "config").__aenter__()


@asynchronous
async def test_a_misspelt_privacy_setting_from_the_python_client_makes_the_experiment_invalid(kube, bench):
    head = {"apiVersion": "fedcore.dev/v1alpha1", "kind": "Experiment", "metadata": {"name": "test"}}
    body = head | {"spec": {"dataset": "pets", "train": {}, "privacy": {"noiseMultipler": 1.1}}}
    with config.new_client_from_config(str(kube.kubeconfig("admin"))) as api:
        where = "fedcore.dev", "v1alpha1", kube.namespace, "experiments"
        client.CustomObjectsApi(api).create_namespaced_custom_object(*where, body)
    async with bench() as b:
        status = await b.reconcile()
        assert (status.phase, status.reason) == ("Failed", "Invalid")
        assert 'spec.privacy.noiseMultipler is not a field. Did you mean "noiseMultiplier"?' in status.message
        assert await b.request() is None
        await to_thread(kube.kubectl, "delete", "experiment/test", "--wait=false")
        assert await b.reconcile() is None
