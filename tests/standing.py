"""A standing hub of real processes, steered through the real commands."""

import asyncio
import json
import signal
import sys
from contextlib import contextmanager

import psutil
import yaml

from fedcore.bus.jetstream import connect
from fedcore.hub.config import login_for
from tests.commands import fedcore, log_of, started, wait_until

FULL_CONSENT = ("--consent", "updates", "--consent", "gradients")  # as the sites of "fedcore run" give


class StandingHub:
    def __init__(self, folder, launcher):
        self.folder, self.launcher, self.own, self.login = folder, launcher, [], folder

    def used_by(self, submitter_file):
        """The same hub, through a submitter's login."""
        other = StandingHub(self.folder, self.launcher)
        other.login = submitter_file
        return other

    def command(self, *arguments, **options):
        return fedcore(*arguments, "--hub", self.login, **options)

    def submit(self, name, status=0, **spec):
        spec = {"dataset": "pets", "model": {"name": "small_cnn"}, "participation": {"sites": 2}} | spec
        (path := self.folder.parent / f"{name}.yaml").write_text(
            yaml.safe_dump({"metadata": {"name": name}, "spec": spec})
        )
        return self.command("submit", path, status=status)

    def status(self, name):
        return json.loads(self.command("status", name, "--json").stdout)

    def pull(self, name):
        self.command("watch", name)
        self.command("pull", name, "--out", out := self.folder.parent / name)
        return json.loads((out / "summary.json").read_text())

    def store(self):
        """Each stream's count of messages and its last sequence, which any write would move."""

        async def look():
            async with connect(login_for(str(self.folder))) as link:
                return {name: (state["messages"], state["last_seq"]) for name, state in (await link.streams()).items()}

        return asyncio.run(look())

    def program(self, name):
        return next(child for child in self.launcher.children() if f"{name}.json" in " ".join(child.cmdline()))

    def broker(self):
        return next(child for child in self.launcher.children() if child.name() == "nats-server")

    def said(self, program, event, run):
        return [record for record in log_of(self.folder, program, event) if record.get("run") == run]

    def start(self, program, settings, prelude=""):
        """Starts one of the hub's programs for the test itself, with the code in `prelude` run first."""
        code = f"{prelude}\nfrom fedcore_services.{program}.main import main\nmain()"
        with (self.folder / "logs" / f"{program}-own.log").open("ab") as log:
            self.own.append(psutil.Popen([sys.executable, "-c", code, self.folder / settings], stderr=log))
        return self.own[-1]


@contextmanager
def standing_hub(folder, datasets, *options):
    sites = [part for site, path in datasets for part in ("--site", f"{site}={path}")]
    hub = StandingHub(folder, launcher := started("hub", "run", folder, *sites, *options))
    try:
        assert any("The hub is up" in line for line in launcher.stderr)
        yield hub
    finally:
        for process in hub.own:
            if process.poll() is None:
                process.kill()
                process.wait()
        children = launcher.children(recursive=True)
        launcher.send_signal(signal.SIGTERM)
        assert "Traceback" not in launcher.communicate(timeout=30)[1]
        wait_until(lambda: not any(child.is_running() for child in children), seconds=10)
