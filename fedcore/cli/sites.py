"""The commands that add, list and revoke a hub's sites."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli import site as at_site
from fedcore.cli.common import AsJson, HubOption, aligned, as_keeper, err, out, print_json
from fedcore.core.errors import InputError

if TYPE_CHECKING:
    from fedcore.bus.connection import Login
    from fedcore.bus.jetstream import JetStream

FILES = SITE, VALUES, LOGIN = "site.yaml", "values.yaml", "login.json"

Name = Annotated[str, typer.Argument(metavar="NAME", help="The site's name, as reports will show it.")]

site_app = typer.Typer(
    no_args_is_help=True, help="At a hub, say which sites may join. At a site, run and watch over it."
)
site_app.add_typer(at_site.commands)


@site_app.command()
def add(
    name: Name,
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
        others = [way.url for way in await membership.endpoints() if way and way.authority == login.authority]
        _save(name, login, next((url for url in others if url != login.url), None), folder)
        try:
            entry = await membership.admit(name, login, earlier)
        except InputError:  # someone else's credentials stand
            for file in FILES:
                (folder / file).unlink()
            raise
        await membership.until_in_force(entry)
        err(f"{name} may now join at {login.url}. Send it this folder privately: it holds the site's password.")
        if login.url.startswith("nats://127.0.0.1:"):
            err('Only this machine can reach that address. For sites elsewhere, give "fedcore hub run" an --address.')

    as_keeper(hub, issue)
    out(str(folder))


@site_app.command("list")
def list_sites(hub: HubOption = None, as_json: AsJson = False) -> None:
    """Show a hub's sites, and which are connected."""
    from fedcore.hub.membership import Membership

    sites = as_keeper(hub, lambda link: Membership(link).sites())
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


@site_app.command()
def revoke(name: Name, hub: HubOption = None) -> None:
    """Cut a site off, and free its share of the store. What it has already taught a model stays."""
    from fedcore.hub.membership import Membership

    as_keeper(hub, lambda link: Membership(link).cut_off(name))
    out(f"{name}: Revoked")


def _save(name: str, login: "Login", other_url: str | None, folder: Path) -> None:
    import yaml

    from fedcore.core.files import write_private
    from fedcore.site.config import starter

    if taken := [folder / file for file in FILES if (folder / file).exists()]:
        raise InputError(f"{taken[0]} exists, and may hold other credentials. Remove it, or give another --out.")
    given = login.model_dump(exclude_none=True)
    values = yaml.safe_dump({"site": name, "hub": given}, sort_keys=False, default_style='"', width=float("inf"))
    write_private(folder / VALUES, f"# For the chart fedcore-site. It holds a password.\n{values}")
    write_private(folder / LOGIN, json.dumps(given, indent=1))
    write_private(folder / SITE, starter(name, login.url, other_url))
