"""Syncs the accounts of the nats-server beside it with the hub's register. It may be killed at any moment."""

import json
import os
import signal
from pathlib import Path

import structlog

from fedcore.bus.accounts import accounts_of
from fedcore.bus.register import BrokerNode, Endpoint
from fedcore.core.files import make_synchronous, write_private
from fedcore.hub.account_sync import Accounts, AccountSync
from fedcore.hub.config import DoorkeeperSettings

from ..program import Health, run_program

log = structlog.get_logger()


async def serve(settings: DoorkeeperSettings, health: Health) -> None:
    def write(accounts: Accounts) -> None:
        write_private(settings.accounts, json.dumps(accounts, indent=1))

    def reconfigure(accounts: Accounts) -> None:
        write(accounts)
        try:
            os.kill(int(settings.pid_file.read_text()), signal.SIGHUP)
        except (OSError, ValueError) as error:
            log.warning("cannot signal the broker", error=repr(error))

    if settings.replicated_store:
        protect_replicated_store(settings.replicated_store)
    login = settings.login.model_copy(update={"url": settings.node})
    if not settings.accounts.exists():  # the node must be up before the register can be read
        write(accounts_of(login, {}))
    trusted = login.authority if settings.web_authority is None else settings.web_authority or None
    web = Endpoint(url=settings.web_url, authority=trusted) if settings.web_url else None
    node = BrokerNode(name=settings.name, url=settings.url, authority=login.authority, web=web)
    account_sync = AccountSync(login, node, {}, reconfigure)
    health.unready_reason = lambda: (
        None if account_sync.has_caught_up.is_set() else "The node does not have its accounts yet."
    )
    await account_sync.serve()


def protect_replicated_store(folder: Path) -> None:
    """Makes every write to a cluster node's store synchronous.

    nats-server 2.15 syncs a replicated stream's log, but not the record that it writes before it deletes a block. If
    every node then loses power, each waits for ever to fetch that block from a leader.
    """
    try:
        make_synchronous(folder)
    except OSError as error:
        log.warning("the store may not survive a power cut of all nodes; mount it with sync", error=repr(error))


def main() -> None:
    run_program(__doc__, DoorkeeperSettings.read, serve)


if __name__ == "__main__":
    main()
