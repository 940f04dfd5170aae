"""The doorkeeper's loop, which keeps one broker node's accounts in step with the register.

So sites, submitters and runs come and go without a restart. It also serves the gateway for submitters, which is thus up
whenever the broker is, with or without a coordinator.
"""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import structlog

from fedcore.bus import subjects
from fedcore.bus.accounts import accounts_of, canary_account, site_user
from fedcore.bus.codec import unpack
from fedcore.bus.connection import Login
from fedcore.bus.jetstream import JetStream, connect
from fedcore.bus.messages import ENDED, Notice
from fedcore.bus.ownership import Grants, Participants
from fedcore.bus.register import BrokerNode, Member, Register, parse
from fedcore.core import prometheus
from fedcore.core.aio import alongside, first_of
from fedcore.core.errors import FedcoreError
from fedcore.hub.gateway import Gateway
from fedcore.hub.migrations import assign_owners

TICK = 0.1
# Seconds that a node is given to reload its configuration. A check that comes too early only restarts the reload.
READ_WITHIN, READ_PER_ACCOUNT = 0.3, 0.002

Accounts = dict[str, Any]
Reconfigure = Callable[[Accounts], None]  # writes the accounts, and tells the node to reload them
# Returns the logins of the hub's own sites. Its argument says whether the register names anyone else. It is called
# before such an outsider is let in, so that the sites can change to a stricter policy first.
OwnSites = Callable[[bool], Mapping[str, Login]]

log = structlog.get_logger()


class AccountSync:
    def __init__(
        self, login: Login, node: BrokerNode, own_sites: Mapping[str, Login], reconfigure: Reconfigure
    ) -> None:
        """`login` is the hub's login, with the URL of this node alone."""
        self._login, self._node, self._own_sites, self._reconfigure = login, node, own_sites, reconfigure
        self._in_force: Accounts = {}
        self.has_caught_up = asyncio.Event()

    async def serve(self, own_sites: OwnSites | None = None) -> NoReturn:
        """Follows the register. It reads all of it again after a reconnection, as the store may be an older one."""
        async with connect(self._login) as js:
            while True:
                await js.connection.until_up()
                await first_of(self._follow(js, own_sites), js.connection.until_lost())

    async def _follow(self, js: JetStream, own_sites: OwnSites | None) -> NoReturn:
        members, runs, read_through, applied = dict[str, Member](), dict[str, Participants](), 0, None
        async with alongside(self._serve_submitters(js)):
            while True:
                latest = applied or 0
                async for stored in js.each(subjects.SITES, subjects.EVERY_REGISTER_ENTRY, read_through):
                    read_through = stored.sequence
                    if stored.subject.startswith(subjects.member("")):
                        members[stored.subject], latest = parse(Member, stored), read_through
                    elif stored.subject.startswith(subjects.participants("")):
                        runs[stored.subject], latest = parse(Participants, stored), read_through
                if latest != applied:
                    if own_sites:
                        self._own_sites = own_sites(any(map(self._is_outsider, members.values())))
                    runs = {subject: run for subject, run in runs.items() if not await _retire_if_ended(js, run)}
                    await self._apply(list(members.values()), list(runs.values()))
                    self.has_caught_up.set()
                    applied = latest
                    await Register(js).report(self._node.model_copy(update={"applied": applied}))
                await asyncio.sleep(TICK)

    async def _serve_submitters(self, js: JetStream) -> NoReturn:
        await assign_owners(js)
        await Gateway(js).serve()

    def _is_outsider(self, member: Member) -> bool:
        """Whether a member is anyone but one of the hub's own sites, which have an entry only once revoked.

        A revoked outsider counts too, as their runs go on.
        """
        return member.role == "submitter" or member.name not in self._own_sites or member.password_hash is not None

    async def _apply(self, members: list[Member], runs: list[Participants]) -> None:
        sites = dict(self._own_sites)
        for site in (member for member in members if member.role == "site"):
            if site.password_hash:
                sites[site.name] = Login(url=self._login.url, user=site_user(site.name), password=site.password_hash)
            else:
                sites.pop(site.name, None)
        submitters = [member for member in members if member.role == "submitter" and member.password_hash]
        if (accounts := accounts_of(self._login, sites, submitters, runs)) == self._in_force:
            return
        # A new account's imports work only after a second reload. Each reload drops the logins that are under way.
        reloads, self._in_force = 1 if accounts.keys() <= self._in_force.keys() else 2, {}
        for _ in range(reloads):
            await self._reload_node(accounts)
        self._in_force = accounts
        prometheus.SITES_ADMITTED.set(len(sites))
        log.info("the broker has its accounts", sites=len(sites), runs=len(runs))

    async def _reload_node(self, accounts: Accounts) -> None:
        """Reloads until it works. A node does not confirm a reload, so each adds a canary login to test it with."""
        canary = self._login.model_copy(update={"user": "witness", "password": secrets.token_hex(24)})
        tries = 1
        while not await self._try_reload(accounts | canary_account(canary), canary):
            if (tries := tries + 1).bit_count() == 1 and tries > 2:  # at powers of two
                log.warning("the broker has not taken its accounts; see its log", tries=tries)

    async def _try_reload(self, accounts: Accounts, canary: Login) -> bool:
        self._reconfigure(accounts)
        await asyncio.sleep(READ_WITHIN + READ_PER_ACCOUNT * len(accounts))
        try:
            async with connect(canary, retry_forever=False):
                return True
        except FedcoreError:
            return False


async def _retire_if_ended(js: JetStream, run: Participants) -> bool:
    """Removes the grants of a run that has ended, and returns whether it did. It is called only before a reload."""
    js = js.with_retry_forever(False)  # a full store must not hold up a revocation
    try:
        notice = await js.last(subjects.NOTICES, subjects.notice(run.run))
        if notice is None or unpack(Notice, notice.content).closed_through != ENDED:
            return False
        await Grants(js).retire(run)
    except FedcoreError as error:
        log.warning("keeps the grants of a run that may have ended", run=run.run, reason=str(error))
        return False
    return True
