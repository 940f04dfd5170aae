"""The people at the hub and the sites. They approve the run, and otherwise do only what a message tells them to."""

import asyncio

from fedcore.bus.register import Register
from fedcore.core.errors import FedcoreError
from fedcore.core.files import write_whole
from fedcore.hub.membership import Membership
from fedcore.local.results import results_of
from fedcore.site.approval import Approvals
from tests.chaos.rig import HUB, WORKERS
from tests.chaos.standing_hub import LAST_BACKUP


class Keeper:
    def __init__(self, rig, experiment, is_busy):
        """`is_busy` says whether a fault is under way at the hub or at a site."""
        self._rig, self._experiment, self._is_busy = rig, experiment, is_busy
        self._name, self.runs, self.advice, self.view = experiment.metadata.name, [], [], None

    async def results(self):
        """Submits the run, and returns its results once it has succeeded and no fault is under way.

        It returns None if the run stops with a message that gives no usable advice.
        """
        control = self._rig.control
        await control.submit(self._experiment)
        while True:
            await asyncio.sleep(0.2)
            self._approve()
            await self._renew_refused_logins()
            try:
                self.view = view = await control.find(self._name)
                if (run := view.requested.request.id) not in self.runs:
                    self.runs.append(run)
                if view.status.results:
                    self.put_the_data_back()
                    if not any(map(self._is_busy, [HUB, *WORKERS])):
                        return await results_of(control, view)
                message, has_stopped = view.message, view.is_answered and view.status.failure
            except FedcoreError as error:
                message, has_stopped = str(error), True
            if message and not await self._follow(message) and has_stopped and not self._is_busy(HUB):
                self.advice.append(f"no good: {message}")
                return None

    def put_the_data_back(self):
        """Restores the images that faults have removed, and returns whether there were any."""
        images = [path for path in self._rig.set_aside if path.suffix == ".png"]
        for image in images:
            image.write_bytes(self._rig.set_aside.pop(image))
        return bool(images)

    def _approve(self):
        for site in WORKERS:
            approvals = Approvals(self._rig.state_of(site))
            try:
                undecided = [one for one in approvals.proposals() if approvals.decision(one.run) is None]
            except FedcoreError:  # the hub's status will say so
                continue
            for proposal in undecided:
                approvals.decide(proposal.run, proposal.name, True, "its owner")

    async def _renew_refused_logins(self):
        """A site whose entry the hub's store has lost is told to ask for new credentials."""
        rig, words = self._rig, "ask its administrator for new ones"
        for site in (site for site in WORKERS if HUB in rig.hub_programs and not any(map(self._is_busy, [HUB, site]))):
            said = (rig.folder / "logs" / f"{site}.log").read_text().splitlines()[-1:]
            if words in "".join(said) and await Register(rig.control.hub.js).entry(site) is None:
                membership = Membership(rig.control.hub.js)
                login, earlier = await membership.credentials_for(site)
                await membership.until_in_force(await membership.admit(site, login, earlier))
                (rig.folder / site / "login.json").write_text(login.model_dump_json(exclude_none=True))
                if not self._is_busy(site):
                    rig.kill(site)
                    rig.start(site)
                self.advice.append(words)

    async def _follow(self, message):
        remedies = {
            "Put back the data": self._resume_with_the_data,
            "Its own log says": self._restore_the_sites_file,
            "then submit it again": self._start_afresh,
            "Restore the hub from a backup": self._restore_the_hub,
            "The hub has no run called": self._submit,
        }
        for words, remedy in remedies.items():
            if words in message:
                await remedy()
                self.advice += [words] * (self.advice[-1:] != [words])
                return True
        return False

    async def _resume_with_the_data(self):
        """Restores the data and resumes. If only a site's credentials have changed, it starts a new run instead."""
        if self.put_the_data_back() or "ask its administrator for new ones" not in self.advice:
            await self._resume()
        elif self.view.state == "Failed":
            await self._start_afresh()

    async def _restore_the_sites_file(self):
        """Restores the files that a site's log names. They are synced, or a power cut would bring the damage back."""
        said = "".join((self._rig.folder / "logs" / f"{site}.log").read_text() for site in WORKERS)
        for path in [path for path in self._rig.set_aside if str(path) in said]:
            if path.parent.exists():
                write_whole(path, self._rig.set_aside.pop(path))
        await self._resume()

    async def _resume(self):
        if self.view.state == "Failed":
            await self._rig.control.set_desired_state(self._name, "run")

    async def _start_afresh(self):
        await self._rig.control.set_desired_state(self._name, "cancel")
        await self._rig.control.answer(self._name, within=60)
        await self._submit()

    async def _restore_the_hub(self):
        if not self._is_busy(HUB):
            self._rig.kill(HUB)
            self._rig.restore(LAST_BACKUP)
            self._rig.start(HUB)

    async def _submit(self):
        self.put_the_data_back()
        await self._rig.control.submit(self._experiment)
