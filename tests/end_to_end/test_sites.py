"""Sites join a standing hub, and are cut off, while it runs. Every link has TLS."""

import asyncio
import json

import pytest
import yaml

from fedcore.bus import subjects
from fedcore.bus.connection import Login
from fedcore.bus.jetstream import connect
from fedcore.bus.messages import GREETING
from fedcore.core.errors import InputError
from fedcore.hub.certificates import certify
from fedcore.local.deployment import free_port
from tests.commands import fedcore, wait_until
from tests.harness import eventually
from tests.pictures import write_classes
from tests.probes import fetched
from tests.standing import standing_hub


@pytest.fixture(scope="module")
def hub(nats_server, tmp_path_factory):
    with standing_hub(tmp_path_factory.mktemp("sites") / "hub", [], "--address", "localhost") as running:
        yield running


def add(hub, name, folder):
    hub.command("site", "add", name, "--out", folder)
    return Login.model_validate_json((folder / "login.json").read_text())


def states(hub):
    listed = hub.command("site", "list", "--json")
    assert not listed.stderr
    return {row["name"]: row["state"] for row in json.loads(listed.stdout)}


def refusal_of(login):
    async def log_in():
        async with connect(login, retry_forever=False):
            return None

    try:
        return asyncio.run(log_in())
    except InputError as error:
        return str(error)


def test_a_run_waits_for_its_sites_and_outlasts_others_coming_and_going(hub, tmp_path):
    hub.submit("pets", train={"rounds": 12})
    names, port, broker, hosted = ["Tartu Ülikool", "oslo"], free_port(), hub.broker().pid, []
    for seed, name in enumerate(names):
        add(hub, name, folder := tmp_path / str(seed))
        data = write_classes(folder / "pets", {"cat": 20, "dog": 20}, seed=seed)
        site = {"name": name, "datasets": {"pets": str(data)}, "state": f"{folder}/state", "cache": f"{folder}/cache"}
        hosted.append({"login": str(folder / "login.json"), "site": site | {"policy": {"approval": False}}})
    (settings := tmp_path / "worker.json").write_text(
        json.dumps({"format": 2, "sites": hosted, "probes": {"port": port}})
    )
    hub.start("worker", settings)
    wait_until(lambda: hub.status("pets")["done"] > 0)
    add(hub, "passing", tmp_path / "passing")
    hub.command("site", "revoke", "passing")

    steps = hub.pull("pets")["steps"]
    assert all(sorted(step["sites"]) == names for step in steps)
    assert states(hub).items() >= {"oslo": "Connected", "Tartu Ülikool": "Connected", "passing": "Revoked"}.items()
    assert fetched(port, "/readyz") == (200, "ok")
    assert "fedcore_broker_losses_total 0.0" in (figures := fetched(port, "/metrics")[1])
    assert 'fedcore_task_seconds_count{outcome="done"}' in figures

    hub.command("site", "revoke", "oslo")
    wait_until(lambda: fetched(port, "/readyz")[0] == 503, seconds=10)
    assert fetched(port, "/livez")[0] == 200
    assert hub.broker().pid == broker


def test_the_values_hold_the_login_and_only_their_owner_reads_them(hub, tmp_path):
    login = add(hub, "no", tmp_path)
    values = yaml.safe_load((tmp_path / "values.yaml").read_text())
    assert values == {"site": "no", "hub": login.model_dump(exclude={"proxy"})}
    assert login.url.startswith("tls://localhost:")
    assert {file.stat().st_mode & 0o077 for file in tmp_path.iterdir()} == {0}
    kept = [file for file in hub.folder.rglob("*") if file.is_file()]
    assert not any(login.password.encode() in file.read_bytes() for file in kept)


def test_mistakes_are_refused_and_change_nothing(hub, tmp_path):
    login = add(hub, "bergen", tmp_path / "first")
    for arguments, words in [
        (["add", "bergen", "--out", tmp_path / "second"], "revoke it first"),
        (["add", "other", "--out", tmp_path / "first"], "may hold other credentials"),
        (["add", "two\nlines"], "Give a short name"),
        (["revoke", "bergn"], '"bergen"'),
    ]:
        assert words in hub.command("site", *arguments, status=2, cwd=tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
    assert "other" not in states(hub)
    assert refusal_of(login) is None


def test_a_site_trusts_only_its_hubs_certificate(hub, tmp_path):
    login = add(hub, "wary", tmp_path / "wary")
    stranger = certify(tmp_path / "stranger", ["localhost"]).authority
    assert "certificate is not trusted" in refusal_of(login.model_copy(update={"authority": stranger}))
    assert "user name or password" in refusal_of(login.model_copy(update={"password": "wrong"}))


def test_revoking_cuts_a_live_link_and_holds_across_a_restart(each_server, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCORE_NATS_SERVER", str(each_server))
    with standing_hub(tmp_path / "hub", [], "--coordinators", 1) as hub:
        gone, staying = add(hub, "gone", tmp_path / "gone"), add(hub, "staying", tmp_path / "staying")

        async def revoke():
            async with connect(gone, "gone") as cut, connect(staying, "staying") as kept:
                await asyncio.to_thread(hub.command, "site", "revoke", "gone")
                await eventually(lambda: not cut.connection.client.is_connected)
                asked = subjects.direct_get(subjects.NOTICES, subjects.notice(GREETING))
                assert b"protocol" in (await kept.connection.client.request(asked, b"", timeout=10)).data

        asyncio.run(revoke())
        assert "offers no TLS" in refusal_of(
            staying.model_copy(update={"authority": certify(tmp_path, ["x"]).authority})
        )
    with standing_hub(tmp_path / "hub", [], "--coordinators", 1) as hub:
        assert (refusal_of(staying), "password" in refusal_of(gone)) == (None, True)
        again = add(hub, "gone", tmp_path / "again")
        assert (refusal_of(again), "password" in refusal_of(gone)) == (None, True)


def test_an_address_that_is_no_host_is_refused(nats_server, tmp_path):
    done = fedcore("hub", "run", tmp_path / "hub", "--address", "https://hub.example.org", status=2)
    assert "Give a name or an IPv4 address" in done.stderr
