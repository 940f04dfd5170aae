import asyncio
import json
import shutil
import subprocess
import sys

import pytest

from fedcore.bus.link import StoreFullError
from fedcore.bus.streams import Storage
from fedcore.hub.control import Control
from fedcore.hub.coordinator import Coordinator
from fedcore.local.nats_server import server_version
from tests.commands import SMALL, write_experiment
from tests.harness import asynchronous, eventually, experiment_of, federation
from tests.needs import lacking
from tests.pictures import write_classes
from tests.toys import Scale

MIB = 2**20


async def fill(link, subject):
    """Until the broker refuses."""
    for size in (MIB // 2, 2**12):
        with pytest.raises(StoreFullError):  # noqa: PT012
            while True:
                await link.with_patience(False).put(subject, bytes(size))


@asynchronous
async def test_a_full_store_pauses_a_run_with_a_message_until_there_is_space(each_server, tmp_path):
    sites = {"a": write_classes(tmp_path / "a", {"cat": 10, "dog": 10})}
    async with federation(each_server, tmp_path, sites, store=32 * MIB, upload_cap=4 * MIB) as bed:
        control = Control(bed.hub.link)
        async with bed.meanwhile(Coordinator(bed.hub.link, "one", Storage(upload_cap=4 * MIB)).serve()):
            await control.submit(experiment_of(model={"name": "small_cnn"}, train={"rounds": 15}))

            async def stands(check):
                return check(await control.find("test"))

            await eventually(lambda: stands(lambda standing: standing.status.done))
            await fill(bed.hub.link, "fc.kept.filler")
            await eventually(lambda: stands(lambda standing: "store is full" in (standing.message or "")))
            assert (await control.find("test")).state == "Waiting"
            await bed.hub.link.purge("KEPT", "fc.kept.filler")
            if server_version(each_server) < (2, 10):  # which counts purged bytes as used until it restarts
                bed.processes.kill("nats-server")
                bed.processes.start(bed.processes.programs["nats-server"])
            await eventually(lambda: stands(lambda standing: standing.state == "Succeeded"))


@asynchronous
async def test_a_site_whose_own_share_is_full_is_named_and_goes_on_when_it_is_freed(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a", "b"], upload_cap=MIB) as bed:
        await fill(await bed.link_of("b"), "fc.up.b.filler")
        pending = asyncio.create_task(bed.coordinator().sum("s", Scale()))
        await eventually(lambda: "b: It cannot upload its reply. The hub's store is full" in str(bed.run.stage.waiting))
        await bed.hub.link.purge("UP_b", "fc.up.b.filler")
        assert (await pending).values[0] == 11


ON_A_SMALL_DISK = """
import json, pathlib, subprocess, sys, time
disk, command = pathlib.Path(sys.argv[1]), [sys.executable, "-m", "fedcore", *sys.argv[2:]]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "small", disk], check=True)
run = subprocess.Popen([*command, "--out", disk / "run"], stderr=subprocess.PIPE, text=True)
while "train.2.fit" not in "".join(path.read_text() for path in disk.glob("run/logs/worker*")):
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
