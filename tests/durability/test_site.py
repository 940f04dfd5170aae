"""A site whose files are lost, damaged or changed, and a second process under its login."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.bus import subjects
from fedcore.bus.codec import pack
from fedcore.bus.hub_side import HubSide
from fedcore.bus.messages import GREETING, Setbacks
from fedcore.core.errors import DataError, InputError
from fedcore.core.files import read_checked, write_checked
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.scanning import scan
from fedcore.protocol.site import State
from fedcore.site.audit_log import AppendOnlyLog
from fedcore.site.budget import Charge
from fedcore.spec.privacy import Spend
from tests.durability.bed import PASSES, TOTAL, Memory, toy_hub
from tests.harness import RUN, asynchronous, eventually, federation
from tests.pictures import write_classes
from tests.toys import SITES, Scale

DAMAGE = {
    "zeroed": lambda content, at: content[:at] + bytes(len(content) - at),
    "flipped": lambda content, at: content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :],
    "truncated": lambda content, at: content[:at],
}
SHARES = st.floats(0, 0.999)


def damage(path, how, share):
    """Damages a file at this share of its length, and returns whether that has changed it."""
    content = path.read_bytes()
    path.write_bytes(damaged := DAMAGE[how](content, int(share * len(content))))
    return damaged != content


async def restart(bed, site, meanwhile):
    await bed.stop(site)
    meanwhile()
    await bed.start(site)


@asynchronous
async def test_a_site_with_every_file_emptied_but_what_it_staged_rebuilds_them(nats_server, tmp_path, monkeypatch):
    def empty():
        for path in (tmp_path / "state/a").rglob("*"):
            if path.is_file() and "staged" not in path.parts:
                path.write_bytes(b"")

    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        await hub.submit(pause_after=3)
        await restart(hub.bed, "a", empty)
        assert await hub.total() == TOTAL


@asynchronous
async def test_a_wiped_site_stops_the_run_while_its_data_differs_and_tells_what_it_lost(
    nats_server, tmp_path, monkeypatch
):
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        await hub.submit(pause_after=3)
        image = next(hub.bed.data["a"].glob("cat/*"))
        image.rename(relabelled := hub.bed.data["a"] / "dog/relabelled.png")
        await restart(hub.bed, "a", lambda: shutil.rmtree(tmp_path / "state/a"))
        view = await hub.final_view()
        assert view.state == "Failed"
        assert "a: Its data is not what it had when the run began" in view.message

        relabelled.rename(image)
        await hub.control.set_desired_state("test", "run")
        assert await hub.total() == TOTAL - 3 * (PASSES - 3) * SITES["a"]  # it counts its passes from 1 again
        assert await hub.setbacks() == {"toy.4.add": {"a": Setbacks(lost=["Memory"])}}


@asynchronous
async def test_a_second_process_under_one_login_is_refused_and_the_hub_hears_of_it(nats_server, tmp_path):
    heard = []

    async def hear(status):
        heard.append(status)

    async with federation(nats_server, tmp_path, ["a"]) as bed:
        assert (await bed.coordinator().sum("before", Scale())).values[0] == 1
        first = bed.workers.pop("a")
        await bed.start("a")
        second, bed.workers["a"] = bed.workers["a"], first
        with pytest.raises(InputError, match='Another process is already connected to the hub as the site "a"'):
            await second
        await HubSide(await bed.hub_link()).listen_to_sites(hear)
        await eventually(lambda: any(status.refused_another_at for status in heard))
        assert (await bed.coordinator().sum("after", Scale())).values[0] == 1

        await restart(bed, "a", lambda: None)  # one that has gone keeps no successor out
        assert (await bed.coordinator().sum("restarted", Scale())).values[0] == 1


@asynchronous
async def test_a_site_tells_an_older_hub_to_upgrade_but_not_one_that_has_been(nats_server, tmp_path):
    async def give_a_task_with_no_version(step):
        await bed.hub.js.put(subjects.task("a", RUN, step), pack({}))
        await eventually(has_no_tasks)

    async def has_no_tasks():
        return await bed.messages_in(subjects.TASKS) == 0

    async with federation(nats_server, tmp_path, ["a"]) as bed:
        await bed.hub.greet()
        await give_a_task_with_no_version("from-before-the-upgrade")
        assert (await bed.coordinator().sum("s", Scale())).values[0] == 1
        assert bed.presence.trouble("a") is None

        await bed.hub.js.purge(subjects.NOTICES, subjects.notice(GREETING))
        await give_a_task_with_no_version("from-an-older-hub")
        await eventually(lambda: (bed.presence.trouble("a") or "").endswith("Upgrade the hub."))


@given(content=st.binary(min_size=1), how=st.sampled_from(sorted(DAMAGE)), share=SHARES)
def test_a_checked_file_comes_back_whole_or_not_at_all(tmp_path_factory, content, how, share):
    write_checked(path := tmp_path_factory.mktemp("checked") / "file", content, durable=False)
    assert read_checked(path) == content
    is_damaged = damage(path, how, share)
    assert read_checked(path) == (None if is_damaged else content)


@given(how=st.sampled_from(sorted(DAMAGE)), share=SHARES)
def test_damaged_arrays_are_computed_again(tmp_path_factory, how, share):
    folder, rows = tmp_path_factory.mktemp("arrays"), np.random.default_rng(0).random((20, 30))
    freeze(scan(write_classes(folder / "images", {"cat": 1}, size=8)), folder)
    data, cache = Dataset(folder), Cache(folder / "cache")
    for _ in range(2):
        assert np.array_equal(data.stored("key", len(rows), rows), rows)
        assert np.array_equal(cache.array("kind", "key", lambda: rows), rows)
        for path in folder.rglob("*.np[yz]"):
            damage(path, how, share)
        data = Dataset(folder)


@given(how=st.sampled_from(["zeroed", "flipped"]), share=st.floats(0, 0.99))
def test_a_damaged_ledger_is_never_read_as_less_spent(tmp_path_factory, how, share):
    book = AppendOnlyLog(Charge, path := tmp_path_factory.mktemp("ledger") / "spent.jsonl")
    for number in range(3):
        book.append(Charge(dataset="data", reply=str(number), cost=Spend(noise_multiplier=1.5, steps=64)))
    assert len(list(book)) == 3
    damage(path, how, share)
    with pytest.raises(DataError, match="is damaged"):
        list(book)


def test_older_staged_values_stay_only_as_far_as_there_is_room(tmp_path):
    for step in range(6):
        State(tmp_path, f"step-{step}", ["step-0"], history_bytes=200).stage(Memory(passes=step))
    assert {path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()} < {*range(67, 101)}  # so two fit
    recalled = [State(tmp_path, "next", [f"step-{step}"]).recall(Memory) for step in range(6)]
    assert [one and one.passes for one in recalled] == [0, None, None, 3, 4, 5]
