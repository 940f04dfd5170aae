"""`fedcore run` on a disk whose power is cut, and whose working files are damaged or wiped, between its tries.

After each fault the user gives the same command again. The last power cut comes just after the command has succeeded.
"""

import json
import os
import random
import re
import shutil
import subprocess
import time

from fedcore.core.files import file_digest
from fedcore.local.workspace import Workspace
from fedcore.spec.loading import experiment_yaml
from tests.chaos import checks
from tests.chaos.disks import damage_a_file, mounted_disk
from tests.chaos.rig import freeze_tree, kill_all, write_datasets
from tests.chaos.trial import TIME_LIMIT, Outcome, experiment_of
from tests.chaos.witness import phase_of
from tests.commands import COMMAND

FAULTS = ["cut_power", "cut_power", "damage_store", "damage_site", "wipe_site"]


def launcher_trial(folder, scenario, seed=0, faults=0, undisturbed=None, only=None):
    draw, outcome, began = random.Random(seed), Outcome(), time.monotonic()
    with mounted_disk(folder / "disk") as disk:
        launcher = Launcher(folder, disk, scenario)
        places = sorted(draw.randrange(len(undisturbed.commits)) for _ in range(max(0, faults - 1)))
        for at in places:
            process = launcher.started()
            launcher.wait_for(process, commits=at)
            time.sleep(draw.uniform(0, 0.3))
            if process.poll() is not None:
                break
            outcome.faults.append(launcher.strike(process, draw.choice(only or FAULTS), draw))
        launcher.wait_for(process := launcher.started())
        if process.poll() != 0:
            kill_all(freeze_tree(process.pid))
            outcome.complaints.append(f"never ended, or stopped: {launcher.said()[-1000:]}")
            return outcome

        outcome.commits, written = launcher.commits(), launcher.digests()
        if faults:
            disk.cut_power(kill=lambda: None)
            outcome.faults.append({"fault": "cut_power", "victim": "launcher", "after": "end", "phase": "ended"})
        if lost := sorted(map(str, dict(written.items() - launcher.digests().items()))):
            outcome.complaints.append(f"lost after it had succeeded: {lost}")
        else:
            outcome.summary = json.loads((launcher.out / "summary.json").read_text())
            outcome.losses = sorted(checks.reported_losses(outcome.summary))
            outcome.complaints += checks.losses_are_told(outcome.summary)
    if undisturbed and outcome.summary:
        spoilt = [key for kind in outcome.losses for key in checks.SPOILS[kind]]
        outcome.complaints += checks.same_results(
            outcome.summary, undisturbed.summary, but=["steps", "sha256", *spoilt]
        )
    outcome.complaints += ["a traceback"] * ("Traceback" in launcher.said())
    outcome.seconds = time.monotonic() - began
    return outcome


class Launcher:
    def __init__(self, folder, disk, scenario):
        self._disk, self._log, self.out = disk, folder / "said.log", disk.folder / "run"
        self._workspace, self._furthest = Workspace(self.out), 0
        (file := folder / "experiment.yaml").write_text(experiment_yaml(experiment_of("chaos", scenario)))
        sites = [f"--site={site}={path}" for site, path in write_datasets(folder / "data").items()]
        self._command = [*COMMAND, "run", file, *sites, "--out", self.out]

    def started(self):
        with self._log.open("ab") as log:
            environment = os.environ | {"FEDCORE_CACHE": str(self._disk.folder / "cache")}
            return subprocess.Popen(self._command, stdout=log, stderr=log, env=environment)

    def wait_for(self, process, commits=None):
        """Waits until the process ends, or until it makes a new commit whose sequence is at least `commits`."""
        deadline, earlier = time.monotonic() + TIME_LIMIT, len(self._committed())
        while process.poll() is None and time.monotonic() < deadline:
            if (
                commits is not None
                and len(self._committed()) > earlier
                and self._committed()[-1]["sequence"] >= commits
            ):
                return
            time.sleep(0.05)

    def strike(self, process, fault, draw):
        frozen, work = freeze_tree(process.pid), self._workspace.work
        last = self._committed()[-1]["step"] if self._committed() else ""
        record = {"fault": fault, "victim": "launcher", "after": last, "phase": phase_of(last)}
        if fault == "cut_power":
            self._disk.cut_power(lambda: kill_all(frozen))
        else:
            kill_all(frozen)
            if fault == "wipe_site" and (sites := sorted(work.glob("sites/*"))):
                shutil.rmtree(draw.choice(sites))
            elif damaged := damage_a_file(work / ("broker" if fault == "damage_store" else "sites"), draw):
                record["hit"] = f"{damaged[2]} {damaged[0].relative_to(work)}"
            self._disk.sync()
        process.wait()
        return record

    def commits(self):
        return [(record["step"], 0) for record in self._committed()]

    def digests(self):
        """Returns the digest of each file in the run folder but the logs, which are not synced."""
        files = (path for path in self.out.rglob("*") if path.is_file() and path.suffix != ".log")
        return {path.relative_to(self.out): file_digest(path) for path in files}

    def said(self):
        return self._log.read_text()

    def _committed(self):
        log = self._workspace.logs / "coordinator.log"
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        return [json.loads(line) for line in lines if re.fullmatch(r'\{[^{\0]*"committed"[^{\0]*\}', line)]
