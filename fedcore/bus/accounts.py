"""nats-server's accounts: the hub's has JetStream, and each site and submitter has one of its own.

Permissions within one account would not be enough. The server does not check reply subjects, so a site could make the
server's own responses fill another site's reply slot, write to the journal or purge a stream.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fedcore.bus import subjects
from fedcore.bus.connection import Login
from fedcore.bus.messages import GREETING
from fedcore.bus.ownership import Participants
from fedcore.bus.register import Member

HUB = "HUB"
# Every site imports these for all runs, and its allow list narrows them to its own. So a new run changes no import.
RUN_READS = [subjects.direct_get(stream, ">") for stream in (subjects.BROADCAST, subjects.NOTICES)]


def server_config(port: int, hub: Login, sites: Mapping[str, Login], sync_always: bool) -> dict[str, Any]:
    """Returns the configuration of a broker on loopback. The caller adds the store's folder."""
    # The server reserves each site's upload cap in full, and would refuse streams beyond the free disk space.
    store = {"max_file_store": 2**60, "max_memory_store": 0, **({"sync_interval": "always"} if sync_always else {})}
    slow_links = {"write_deadline": "60s"}
    return {"host": "127.0.0.1", "port": port, "jetstream": store, "accounts": accounts_of(hub, sites), **slow_links}


def accounts_of(
    hub: Login,
    sites: Mapping[str, Login],
    submitters: Collection[Member] = (),
    runs: Collection[Participants] | None = None,
) -> dict[str, Any]:
    """Returns the broker's accounts. A site may read only those of the `runs` that name it.

    With no `runs`, the accounts are for a broker without a doorkeeper, whose sites may read every run.
    """
    reads = {site: list(RUN_READS) if runs is None else [_read_notice(GREETING)] for site in sites}
    for run in runs or ():
        for site, subject in _grants(run):
            reads.get(site, []).append(subject)
    accounts: dict[str, Any] = {}
    exports: dict[str, dict[str, Any]] = {}  # one for each subject, which names every account that may use it

    def export(subject: str, account: str, streamed: bool = False) -> None:
        new = {"service": subject, "accounts": [], **({"response_type": "stream"} if streamed else {})}
        exports.setdefault(subject, new)["accounts"].append(account)

    for site, login in sites.items():
        account, services = f"SITE_{subjects.token(site)}", subjects.site_services(site)
        inbox = f"{subjects.inbox(site)}.>"  # never exported: two processes under one login find each other there
        for subject in (*services, *RUN_READS):
            export(subject, account, streamed=services.get(subject, False))
        user = _user(login) | _allowed([*services, *reads[site], inbox], [inbox])
        accounts[account] = {"users": [user], "imports": [_import(subject) for subject in (*services, *RUN_READS)]}
    for member in submitters:
        assert member.key
        account, kinds = f"SUBMITTER_{member.key}", ["read"] if member.is_read_only else ["read", "steer"]
        routes = {subjects.own_gateway(kind): subjects.gateway(member.name, member.key, kind) for kind in kinds}
        for subject in routes.values():
            export(subject, account)
        user = {"user": user_of(member.name, "submitter"), "password": member.password_hash}
        accounts[account] = {
            "users": [user | _allowed(list(routes), ["_INBOX.>"])],
            "imports": [_import(subject) | {"to": own} for own, subject in routes.items()],
        }
    return {HUB: {"jetstream": "enabled", "users": [_user(hub)], "exports": list(exports.values())}, **accounts}


def canary_account(login: Login) -> dict[str, Any]:
    """Returns an account that can log in and do nothing else. It shows whether a node has reloaded its accounts."""
    nothing = {"deny": [">"]}
    return {"WITNESS": {"users": [{**_user(login), "permissions": {"publish": nothing, "subscribe": nothing}}]}}


def site_user(site: str) -> str:
    return user_of(site, "site")


def user_of(name: str, role: str) -> str:
    return f"{role}-{subjects.token(name)}"


def is_submitter(login: Login) -> bool:
    return login.user.startswith(user_of("", "submitter"))


def _grants(run: Participants) -> Iterator[tuple[str, str]]:
    """Yields each site with each subject that it may read. The run's id precedes any wildcard, so none widens it."""
    for site in run.invited:
        yield site, _read_notice(run.run)
        yield site, subjects.direct_get(subjects.NOTICES, subjects.proposal(run.run))
    for site in run.taking_part:
        yield site, subjects.direct_get(subjects.BROADCAST, f"{subjects.broadcast(run.run)}.>")


def _read_notice(run: str) -> str:
    return subjects.direct_get(subjects.NOTICES, subjects.notice(run))


def _import(subject: str) -> dict[str, Any]:
    return {"service": {"account": HUB, "subject": subject}}


def _allowed(publish: list[str], subscribe: list[str]) -> dict[str, Any]:
    return {"permissions": {"publish": {"allow": publish}, "subscribe": {"allow": subscribe}}}


def _user(login: Login) -> dict[str, Any]:
    return {"user": login.user, "password": login.password}
