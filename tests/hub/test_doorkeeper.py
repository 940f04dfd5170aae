"""fedcore-doorkeeper beside a nats-server whose configuration includes its file, as in the hub's chart."""

import asyncio
import signal
import subprocess
import sys

import pytest

from fedcore.bus.jetstream import connect
from fedcore.bus.settings import Probes
from fedcore.bus.streams import Storage, Streams
from fedcore.core.errors import FedcoreError, InputError
from fedcore.hub import membership
from fedcore.hub.config import DoorkeeperSettings
from fedcore.hub.membership import Membership
from fedcore.local.deployment import Logins, free_port
from fedcore.local.processes import Processes, Program
from tests.harness import asynchronous, eventually
from tests.probes import fetched


def is_synchronous(path):
    return "S" in subprocess.check_output(["lsattr", path], text=True).split()[0]


async def may_enter(login):
    try:
        async with connect(login, retry_forever=False):
            return True
    except InputError:
        return False


@asynchronous
async def test_a_revocation_made_while_it_is_down_is_said_to_wait_and_then_holds(each_server, tmp_path, monkeypatch):
    logins, port, accounts = Logins.fresh([]), free_port(), tmp_path / "accounts.conf"
    hub, files = logins.hub, {"accounts": accounts, "pid_file": tmp_path / "pid"}
    (restored := tmp_path / "jetstream/restored").parent.mkdir()
    restored.touch()
    files["replicated_store"] = restored.parent
    settings = DoorkeeperSettings(login=hub, node=hub.url, url=hub.url, probes=Probes(port=port), **files)
    settings.write(tmp_path / "doorkeeper.json")
    (tmp_path / "nats.conf").write_text(
        f'listen: "127.0.0.1:{logins.port}"\npid_file: "{tmp_path}/pid"\njetstream {{ store_dir: "{tmp_path}" }}\n'
        "accounts {\ninclude accounts.conf\n}\n"
    )
    program = Program(
        "keeper", [sys.executable, "-m", "fedcore_services.doorkeeper.main", tmp_path / "doorkeeper.json"]
    )
    with Processes(tmp_path / "logs") as processes:
        processes.start(program)
        await eventually(accounts.exists)
        assert fetched(port, "/readyz")[0] == 503
        assert is_synchronous(restored)
        processes.running["keeper"].send_signal(signal.SIGSTOP)  # 2.9.10 can crash if a stream is read as it is made
        processes.start(Program("nats-server", [each_server, "--config", tmp_path / "nats.conf"]))
        async with connect(hub) as link:
            await Streams(link, Storage()).prepare()
            processes.running["keeper"].send_signal(signal.SIGCONT)
            members = Membership(link)
            login, _ = await members.credentials_for("oslo")  # before the doorkeeper has reported
            assert fetched(port, "/readyz")[0] == 200
            blocks = list(restored.parent.rglob("*.blk"))
            assert blocks
            assert all(map(is_synchronous, blocks))
            assert not await may_enter(login)
            await members.until_in_force(await members.admit("oslo", login, None))
            assert await may_enter(login)
            assert "fedcore_sites_admitted 1.0" in fetched(port, "/metrics")[1]

            processes.kill("keeper")
            revoked = await members.revoke("oslo")
            with monkeypatch.context() as patch:
                patch.setattr(membership, "CONFIRM_WITHIN", 0.5)
                with pytest.raises(FedcoreError, match="recorded, but is not yet in force"):
                    await members.until_in_force(revoked)
            await asyncio.to_thread(processes.start, program)
            await members.until_in_force(revoked)
            assert not await may_enter(login)
