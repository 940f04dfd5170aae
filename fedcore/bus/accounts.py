"""nats-server's configuration: the hub's account has JetStream, and each site and submitter has one of its own.

Permissions within one account would not do. The server does not check reply subjects, so a site could have the
server's own answers fill another's reply slot, write the journal or purge a stream.
"""

from collections.abc import Collection, Mapping
from typing import Any

from fedcore.bus import subjects
from fedcore.bus.connection import Login

HUB = "HUB"


def server_config(port: int, hub: Login, sites: Mapping[str, Login], sync_always: bool) -> dict[str, Any]:
    """For loopback, and without the store's folder."""
    # The server sets each site's upload cap aside in full, and would refuse streams beyond the free disk.
    store = {"max_file_store": 2**60, "max_memory_store": 0, **({"sync_interval": "always"} if sync_always else {})}
    slow_links = {"write_deadline": "60s"}
    return {"host": "127.0.0.1", "port": port, "jetstream": store, "accounts": accounts_of(hub, sites), **slow_links}


def accounts_of(hub: Login, sites: Mapping[str, Login], submitters: Collection[Login] = ()) -> dict[str, Any]:
    exports = [
        {"service": subject, "accounts": [_account(site)], **({"response_type": "stream"} if streamed else {})}
        for site in sites
        for subject, streamed in subjects.site_services(site).items()
    ]
    accounts = {_account(site): _site_account(site, login) for site, login in sites.items()}
    for login in submitters:
        services, account = subjects.submitter_services(sites), login.user
        exports += [{"service": subject, "accounts": [account]} for subject in services]
        imports = [one | {"to": subjects.as_imported(one["service"]["subject"])} for one in _imports(services)]
        accounts[account] = {"users": [_user(login)], "imports": imports}
    return {HUB: {"jetstream": "enabled", "users": [_user(hub)], "exports": _merged(exports)}, **accounts}


def witness_account(login: Login) -> dict[str, Any]:
    """It can log in, and nothing more."""
    nothing = {"deny": [">"]}
    return {"WITNESS": {"users": [{**_user(login), "permissions": {"publish": nothing, "subscribe": nothing}}]}}


def site_user(site: str) -> str:
    return user_of(site, "site")


def user_of(name: str, role: str) -> str:
    return f"{role}-{subjects.token(name)}"


def _imports(services: list[str]) -> list[dict[str, Any]]:
    return [{"service": {"account": HUB, "subject": subject}} for subject in services]


def _site_account(site: str, login: Login) -> dict[str, Any]:
    services = list(subjects.site_services(site))
    inbox = f"{subjects.inbox(site)}.>"  # never exported: two processes under one login find each other there
    permissions = {"publish": {"allow": [*services, inbox]}, "subscribe": {"allow": [inbox]}}
    return {
        "users": [{**_user(login), "permissions": permissions}],
        "imports": _imports(services),
    }


def _merged(exports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One export for each subject, naming every account that may use it."""
    by_subject: dict[str, dict[str, Any]] = {}
    for export in exports:
        by_subject.setdefault(export["service"], {**export, "accounts": []})["accounts"] += export["accounts"]
    return list(by_subject.values())


def _account(site: str) -> str:
    return f"SITE_{subjects.token(site)}"


def _user(login: Login) -> dict[str, str]:
    return {"user": login.user, "password": login.password}
