"""The commands that add, list and revoke a hub's submitters."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedcore.cli.common import AsJson, HubOption, as_keeper, err, out, print_json
from fedcore.core.errors import InputError

if TYPE_CHECKING:
    from fedcore.bus.jetstream import JetStream

Name = Annotated[str, typer.Argument(metavar="NAME", help="As the sites will see it.")]

submitter_app = typer.Typer(no_args_is_help=True, help="Say who may submit runs to a hub under their own name.")


@submitter_app.command()
def add(
    name: Name,
    file: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="By default NAME.json.")] = None,
    websocket: Annotated[bool, typer.Option("--websocket", help="With the hub's wss:// address.")] = False,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="They can only show and pull the runs that are shared with them.")
    ] = False,
    gigabytes: Annotated[
        float | None, typer.Option(min=0.001, help="Their share of the store, for uploads and results. By default 8.")
    ] = None,
    hub: HubOption = None,
) -> None:
    """Issue a submitter's login and signing key, in a file for their --hub."""
    from fedcore.bus.signing import Submitter, fingerprint_of
    from fedcore.bus.subjects import is_site_name, token
    from fedcore.core.files import write_private
    from fedcore.hub.membership import Membership

    if not is_site_name(name) or len(token(name)) > 150:
        raise InputError(f"A submitter cannot be called {name!r:.80}. Give a short name.")
    if gigabytes is not None and not math.isfinite(gigabytes):
        raise InputError(f"--gigabytes cannot be {gigabytes}. Give a number.")
    if (path := file or Path(f"{token(name)}.json")).exists():
        raise InputError(f"{path} exists, and may hold other credentials. Remove it, or give another --out.")

    async def issue(link: "JetStream") -> None:
        membership = Membership(link, "submitter")
        login, earlier = await membership.credentials_for(name, websocket)
        given = {"format": 1, "login": login.model_dump(exclude_none=True), "submitter": submitter.model_dump()}
        write_private(path, json.dumps(given, indent=1))
        try:
            entry = await membership.admit(name, login, earlier, key=submitter.key, is_read_only=read_only, **share)
        except InputError:  # someone else's credentials stand
            path.unlink()
            raise
        await membership.until_in_force(entry)

    submitter, share = Submitter(name=name), {"gigabytes": gigabytes} if gigabytes else {}
    as_keeper(hub, issue)
    err(f"Send {name} this file privately, and keep no copy. Sites will see the key {fingerprint_of(submitter.key)}.")
    out(str(path))


@submitter_app.command("list")
def list_submitters(hub: HubOption = None, as_json: AsJson = False) -> None:
    """Show a hub's submitters, and their keys' fingerprints."""
    from fedcore.bus.register import Register
    from fedcore.bus.signing import fingerprint_of

    async def read(link: "JetStream") -> list[dict[str, Any]]:
        members = [entry.member async for entry in Register(link).entries() if entry.member.role == "submitter"]
        return [
            {"name": one.name, "fingerprint": one.key and fingerprint_of(one.key), "since": one.since.isoformat()}
            | {"readOnly": one.is_read_only, "gigabytes": one.gigabytes}
            for one in sorted(members, key=lambda one: one.name)
        ]

    rows = as_keeper(hub, read)
    if as_json:
        print_json(rows)
    elif not rows:
        err('The hub has no submitters. "fedcore submitter add NAME" issues credentials for one.')
    for row in [] if as_json else rows:
        out(f"{row['fingerprint'] or 'Revoked':31}{row['name']}{' (read-only)' if row['readOnly'] else ''}")


@submitter_app.command()
def revoke(name: Name, hub: HubOption = None) -> None:
    """Cut a submitter off. Their runs go on, and the hub's administrator can share or cancel them."""
    from fedcore.hub.membership import Membership

    as_keeper(hub, lambda link: Membership(link, "submitter").cut_off(name))
    out(f"{name}: Revoked")
