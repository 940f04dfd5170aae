"""Keeps one node's accounts in step with the register, so that sites come and go while the broker runs."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import structlog

from fedcore import metrics
from fedcore.bus.accounts import accounts_of, user_of, witness_account
from fedcore.bus.connection import Login
from fedcore.bus.link import connect
from fedcore.bus.register import Door, Member, Register
from fedcore.errors import FedcoreError

TICK = 0.3
READINGS = 2  # a new account's imports work only after the second. Each drops the logins that are under way.

Reconfigure = Callable[[dict[str, Any]], None]  # writes the accounts, and tells the node to read them

log = structlog.get_logger()


class Doorkeeper:
    def __init__(self, login: Login, door: Door, own_sites: Mapping[str, Login], reconfigure: Reconfigure) -> None:
        """`login` is the hub's, with the URL of this node alone."""
        self._login, self._door, self._reconfigure = login, door, reconfigure
        self._sites, self._submitters = dict(own_sites), dict[str, Login]()
        self.has_caught_up = asyncio.Event()

    async def serve(self) -> NoReturn:
        async with connect(self._login) as link:
            register, read_through, applied = Register(link), 0, None
            while True:
                async for entry in register.entries(read_through):
                    read_through = entry.sequence
                    self._note(entry.member)
                if read_through != applied:
                    await self._apply()
                    self.has_caught_up.set()
                    applied = read_through
                    await register.report(self._door.model_copy(update={"applied": applied}))
                await asyncio.sleep(TICK)

    def _note(self, member: Member) -> None:
        admitted = self._sites if member.role == "site" else self._submitters
        if member.password_hash:
            user = user_of(member.name, member.role)
            admitted[member.name] = Login(url=self._login.url, user=user, password=member.password_hash)
        else:
            admitted.pop(member.name, None)

    async def _apply(self) -> None:
        for _ in range(READINGS):
            await self._have_the_node_read()
        metrics.SITES_ADMITTED.set(len(self._sites))
        log.info("the broker has its accounts", sites=len(self._sites))

    async def _have_the_node_read(self) -> None:
        """A node does not say whether it took its new configuration, so that holds a login to try it with."""
        witness = self._login.model_copy(update={"user": "witness", "password": secrets.token_hex(24)})
        accounts, tries = accounts_of(self._login, self._sites, self._submitters.values()) | witness_account(witness), 1
        while not await self._is_taken(accounts, witness):
            if (tries := tries + 1).bit_count() == 1 and tries > 2:  # ever more rarely
                log.warning("the broker has not taken its accounts; see its log", tries=tries)

    async def _is_taken(self, accounts: dict[str, Any], witness: Login) -> bool:
        self._reconfigure(accounts)
        await asyncio.sleep(TICK)
        try:
            async with connect(witness, is_patient=False):
                return True
        except FedcoreError:
            return False
