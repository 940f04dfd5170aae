"""The commands for a hub's sites."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.hub import HubOption, linked
from fedcore.cli.model import AsJson
from fedcore.cli.printing import err, out
from fedcore.errors import InputError

if TYPE_CHECKING:
    from fedcore.bus.connection import Login
    from fedcore.bus.link import Link

VALUES, LOGIN = "values.yaml", "login.json"

Name = Annotated[str, typer.Argument(metavar="NAME", help="The site's name, as reports will show it.")]

site_app = typer.Typer(no_args_is_help=True, help="Say which sites may join a hub.")


@site_app.command()
def add(
    name: Name,
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="FOLDER", help="For its credentials. By default sites/NAME.")
    ] = None,
    hub: HubOption = None,
) -> None:
    """Issue a site's credentials, with the values for its Helm chart."""
    from fedcore.bus.subjects import is_site_name, token
    from fedcore.hub.membership import Membership

    if not is_site_name(name):
        raise InputError(f"A site cannot be called {name!r:.80}. Give a short name, such as tartu.")
    folder = folder or Path("sites", token(name))

    async def issue(link: "Link") -> None:
        membership = Membership(link)
        login, earlier = await membership.credentials_for(name)
        _save(name, login, folder)
        try:
            entry = await membership.admit(name, login, earlier)
        except InputError:  # someone else's credentials stand
            for file in (VALUES, LOGIN):
                (folder / file).unlink()
            raise
        await membership.until_in_force(entry)
        err(f"{name} may now join at {login.url}. Send it this folder privately: it holds the site's password.")
        if login.url.startswith("nats://127.0.0.1:"):
            err('Only this machine can reach that address. For sites elsewhere, give "fedcore hub run" an --address.')

    linked(hub, issue)
    out(str(folder))


@site_app.command("list")
def list_sites(hub: HubOption = None, as_json: AsJson = False) -> None:
    """Show a hub's sites, and which are connected."""
    from fedcore.hub.membership import Membership

    sites = linked(hub, lambda link: Membership(link).sites())
    if as_json:
        print(
            json.dumps([site._asdict() | {"since": site.since and site.since.isoformat()} for site in sites], indent=1)
        )
    elif not sites:
        err('The hub has no sites. "fedcore site add NAME" issues credentials for one.')
    else:
        width = max(4, *(len(site.name) for site in sites))
        out(f"{'NAME':{width}}  STATE      DATASETS")
        for site in sites:
            out(f"{site.name:{width}}  {site.state:9}  {', '.join(site.datasets)}".rstrip())


@site_app.command()
def revoke(name: Name, hub: HubOption = None) -> None:
    """Cut a site off. What it has already taught a model stays."""
    from fedcore.hub.membership import Membership

    async def cut_off(link: "Link") -> None:
        membership = Membership(link)
        await membership.until_in_force(await membership.revoke(name))

    linked(hub, cut_off)
    out(f"{name}: Revoked")


def _save(name: str, login: "Login", folder: Path) -> None:
    import yaml

    from fedcore.files import write_private

    if taken := [folder / file for file in (VALUES, LOGIN) if (folder / file).exists()]:
        raise InputError(f"{taken[0]} exists, and may hold other credentials. Remove it, or give another --out.")
    given = login.model_dump(exclude_none=True)
    values = yaml.safe_dump({"site": name, "hub": given}, sort_keys=False, default_style='"', width=float("inf"))
    write_private(folder / VALUES, f"# For the chart fedcore-site. It holds a password.\n{values}")
    write_private(folder / LOGIN, json.dumps(given, indent=1))
