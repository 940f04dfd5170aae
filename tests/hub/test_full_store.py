import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from fedcore.bus.codec import pack
from fedcore.bus.jetstream import StoreFullError
from fedcore.bus.messages import SiteStatus
from fedcore.bus.streams import Storage
from fedcore.hub.client import HubClient
from fedcore.hub.coordinator import Coordinator
from tests.commands import SMALL, write_experiment
from tests.harness import asynchronous, eventually, experiment_of, federation
from tests.needs import lacking
from tests.pictures import write_classes
from tests.toys import Scale

MIB = 2**20


async def fill(link, subject, sizes=(MIB // 2, 2**12)):
    """Writes to the subject until the store is full."""
    for size in sizes:
        with pytest.raises(StoreFullError):  # noqa: PT012
            while True:
                await link.with_retry_forever(False).put(subject, bytes(size))


@asynccontextmanager
async def paused_in_training(server, folder):
    sites = {"a": write_classes(folder / "a", {"cat": 10, "dog": 10})}
    async with federation(server, folder, sites, store=32 * MIB, upload_cap=4 * MIB) as bed:
        control = HubClient(bed.hub.js.with_retry_forever(False))

        async def until(check):
            async for view in control.follow("test"):
                if check(view):
                    return view

        async with bed.meanwhile(Coordinator(bed.hub.js, "one", Storage(upload_cap=4 * MIB)).serve()):
            await control.submit(experiment_of(model={"name": "small_cnn"}, train={"rounds": 30}))
            await until(lambda view: view.status.stage == "Training" and view.status.done)
            await fill(bed.hub.js, "fc.kept.filler")
            assert (await until(lambda view: "store is full" in str(view.message))).state == "Waiting"
            yield bed, control, until


@asynchronous(seconds=60)
async def test_a_full_store_pauses_a_run_with_a_message_until_there_is_space(nats_server, tmp_path):
    async with paused_in_training(nats_server, tmp_path) as (bed, _, until):
        await bed.hub.js.purge("KEPT", "fc.kept.filler")
        assert (await until(lambda view: view.has_ended)).state == "Succeeded"


@asynchronous(seconds=60)
async def test_a_run_can_be_cancelled_while_the_store_is_full(nats_server, tmp_path):
    async with paused_in_training(nats_server, tmp_path) as (bed, control, until):
        await fill(bed.hub.js, "fc.kept.filler", sizes=[1])
        await control.set_desired_state("test", "cancel")
        assert (await until(lambda view: view.has_ended)).state == "Cancelled"
        assert await bed.hub.js.subjects("KEPT") == ["fc.kept.filler"]


@asynchronous(seconds=60)
async def test_a_cancellation_is_answered_though_the_store_fills_just_after_it(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"], started=[], store=32 * MIB, upload_cap=4 * MIB) as bed:
        control = HubClient(bed.hub.js.with_retry_forever(False))
        await control.submit(experiment_of(model={"name": "small_cnn"}, train={}))
        run = (await control.runs.request("test")).request.id
        await bed.hub.js.put(f"fc.kept.{run}.{'0' * 64}.0.model", bytes(MIB - 2**13))
        await control.set_desired_state("test", "cancel")
        await fill(bed.hub.js, "fc.kept.filler")

        async def is_cancelled():
            return (await control.runs.status(run)).status.state == "Cancelled"

        async with bed.meanwhile(Coordinator(bed.hub.js, "one", Storage(upload_cap=4 * MIB)).serve()):
            await eventually(is_cancelled)


@asynchronous(seconds=60)
async def test_a_site_for_which_the_store_has_no_room_is_named(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"], store=32 * MIB, upload_cap=20 * MIB) as bed:
        await bed.hub.js.connection.send("fc.status.b", pack(SiteStatus(site="b")))
        await eventually(
            lambda: "The hub cannot make its queue. The hub's store is full" in str(bed.presence.trouble("b"))
        )


@asynchronous
async def test_a_site_whose_own_share_is_full_is_named_and_goes_on_when_it_is_freed(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a", "b"], upload_cap=MIB) as bed:
        await fill(await bed.link_of("b"), "fc.up.b.filler")
        pending = asyncio.create_task(bed.coordinator().sum("s", Scale()))
        await eventually(lambda: "b: It cannot upload its reply. The hub's store is full" in str(bed.run.stage.waiting))
        await bed.hub.js.purge("UP_b", "fc.up.b.filler")
        assert (await pending).values[0] == 11


ON_A_SMALL_DISK = """
import json, pathlib, subprocess, sys, time
disk, command = pathlib.Path(sys.argv[1]), [sys.executable, "-m", "fedcore", *sys.argv[2:]]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "small", disk], check=True)
run = subprocess.Popen([*command, "--out", disk / "run"], stderr=subprocess.PIPE, text=True)
while "train.2.fit" not in "".join(path.read_text() for path in disk.glob("run/private/logs/worker*")):
    time.sleep(0.02)
subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1M"], capture_output=True)
said = next(line for line in run.stderr if "Paused" in line)
(disk / "filler").unlink()
print(json.dumps([said, run.communicate()[1], json.loads((disk / "run/summary.json").read_text())["state"]]))
"""


def test_a_full_disk_pauses_fedcore_run_until_there_is_space(nats_server, tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], check=False).returncode:
        lacking("a private mount namespace cannot be made here")
    experiment = write_experiment(tmp_path, **SMALL | {"train": {"rounds": 20}})
    (disk := tmp_path / "disk").mkdir()
    arguments = ["run", experiment, "--site", f"a={write_classes(tmp_path / 'a', {'cat': 30, 'dog': 30})}"]
    done = subprocess.run(
        [*private, sys.executable, "-c", ON_A_SMALL_DISK, disk, *arguments], capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    paused, later, state = json.loads(done.stdout.splitlines()[-1])
    assert "is full" in paused
    assert "There is space again" in later
    assert state == "Succeeded"
