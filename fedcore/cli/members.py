"""The commands that add, list and revoke a hub's sites and submitters."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedcore.cli import console
from fedcore.cli import site as at_site
from fedcore.cli.common import AsJson, HubOption, aligned, as_administrator, err, out, print_json
from fedcore.core.errors import InputError
from fedcore.core.files import write_private

if TYPE_CHECKING:
    from fedcore.bus.connection import Login
    from fedcore.bus.jetstream import JetStream

FILES = SITE, VALUES, LOGIN = "site.yaml", "values.yaml", "login.json"

SiteName = Annotated[str, typer.Argument(metavar="NAME", help="The site's name, as reports will show it.")]
SubmitterName = Annotated[str, typer.Argument(metavar="NAME", help="As the sites will see it.")]

site_app = typer.Typer(
    no_args_is_help=True, help="At a hub, say which sites may join. At a site, run and watch over it."
)
site_app.add_typer(at_site.commands)
site_app.add_typer(console.site_commands)
submitter_app = typer.Typer(no_args_is_help=True, help="Say who may submit runs to a hub under their own name.")


@site_app.command("add")
def add_site(
    name: SiteName,
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="FOLDER", help="For its credentials. By default sites/NAME.")
    ] = None,
    websocket: Annotated[
        bool, typer.Option("--websocket", help="With the hub's wss:// address, for port 443.")
    ] = False,
    hub: HubOption = None,
) -> None:
    """Issue a site's credentials, with a starter site.yaml and the values for its Helm chart."""
    from fedcore.bus.subjects import is_site_name, token
    from fedcore.hub.membership import Membership

    if not is_site_name(name):
        raise InputError(f"A site cannot be called {name!r:.80}. Give a short name, such as tartu.")
    folder = folder or Path("sites", token(name))

    async def issue(link: "JetStream") -> None:
        membership = Membership(link)
        login, earlier = await membership.credentials_for(name, websocket)
        others = [one.url for one in await membership.endpoints() if one and one.authority == login.authority]
        _save_site(name, login, next((url for url in others if url != login.url), None), folder)
        try:
            entry = await membership.admit(name, login, earlier)
        except InputError:  # someone else has added this name meanwhile
            for file in FILES:
                (folder / file).unlink()
            raise
        await membership.until_in_force(entry)
        err(f"{name} may now join at {login.url}. Send it this folder privately: it holds the site's password.")
        if login.url.startswith("nats://127.0.0.1:"):
            err('Only this machine can reach that address. For sites elsewhere, give "fedcore hub run" an --address.')

    as_administrator(hub, issue)
    out(str(folder))


@site_app.command("list")
def list_sites(hub: HubOption = None, as_json: AsJson = False) -> None:
    """Show a hub's sites, and which are connected."""
    from fedcore.hub.membership import Membership

    sites = as_administrator(hub, lambda link: Membership(link).sites())
    if as_json:
        print_json([site._asdict() | {"since": site.since and site.since.isoformat()} for site in sites])
    elif not sites:
        err('The hub has no sites. "fedcore site add NAME" issues credentials for one.')
    else:
        rows = [(site.name, site.state, site.version or "", ", ".join(site.datasets)) for site in sites]
        header, *lines = aligned([("NAME", "STATE", "VERSION", "DATASETS"), *rows])
        out(header)
        for line, site in zip(lines, sites, strict=True):
            out(line)
            if site.note:
                out(f"  {' '.join(site.note.split())}")


@site_app.command("revoke")
def revoke_site(name: SiteName, hub: HubOption = None) -> None:
    """Cut a site off, and free its share of the store. What it has already taught a model stays."""
    from fedcore.hub.membership import Membership

    as_administrator(hub, lambda link: Membership(link).cut_off(name))
    out(f"{name}: Revoked")


@submitter_app.command("add")
def add_submitter(
    name: SubmitterName,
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
        except InputError:  # someone else has added this name meanwhile
            path.unlink()
            raise
        await membership.until_in_force(entry)

    submitter, share = Submitter(name=name), {"gigabytes": gigabytes} if gigabytes else {}
    as_administrator(hub, issue)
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

    rows = as_administrator(hub, read)
    if as_json:
        print_json(rows)
    elif not rows:
        err('The hub has no submitters. "fedcore submitter add NAME" issues credentials for one.')
    else:
        for row in rows:
            out(f"{row['fingerprint'] or 'Revoked':31}{row['name']}{' (read-only)' if row['readOnly'] else ''}")


@submitter_app.command("revoke")
def revoke_submitter(name: SubmitterName, hub: HubOption = None) -> None:
    """Cut a submitter off. Their runs go on, and the hub's administrator can share or cancel them."""
    from fedcore.hub.membership import Membership

    as_administrator(hub, lambda link: Membership(link, "submitter").cut_off(name))
    out(f"{name}: Revoked")


def _save_site(name: str, login: "Login", other_url: str | None, folder: Path) -> None:
    import yaml

    from fedcore.site.config import starter

    if taken := [folder / file for file in FILES if (folder / file).exists()]:
        raise InputError(f"{taken[0]} exists, and may hold other credentials. Remove it, or give another --out.")
    given = login.model_dump(exclude_none=True)
    values = yaml.safe_dump({"site": name, "hub": given}, sort_keys=False, default_style='"', width=float("inf"))
    write_private(folder / VALUES, f"# For the chart fedcore-site. It holds a password.\n{values}")
    write_private(folder / LOGIN, json.dumps(given, indent=1))
    write_private(folder / SITE, starter(name, login.url, other_url))
