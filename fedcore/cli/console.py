"""`fedcore console` and `fedcore site console`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.common import HubOption, err, limit_threads, stoppable
from fedcore.cli.site import File, load_site
from fedcore.core.errors import InputError

if TYPE_CHECKING:
    from aiohttp.web import Application

    from fedcore.console.gate import Gate

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="By default, a free port.", show_default=False)]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="Its public address, behind a proxy.")]
UserHeader = Annotated[
    str | None, typer.Option(metavar="NAME", help="In place of the token: the header in which a proxy names the user.")
]
Administrators = Annotated[
    list[str] | None, typer.Option("--administrator", metavar="USER", help="A user who has every right. Repeat it.")
]
commands, site_commands = typer.Typer(), typer.Typer()


@commands.command()
def console(
    folders: Annotated[
        list[Path] | None, typer.Argument(metavar="[FOLDER...]", help="Runs, or folders of them. By default, this one.")
    ] = None,
    hub: HubOption = None,
    host: Host = "127.0.0.1",
    port: Port = 0,
    url: Url = None,
    user_header: UserHeader = None,
    administrators: Administrators = None,
) -> None:
    """Follow a hub's runs or this machine's in a browser. It prints the address, which holds its token."""
    from fedcore.console.folders import FolderRuns
    from fedcore.console.gate import Gate
    from fedcore.console.hub_pages import console_for
    from fedcore.console.runs import HubRuns
    from fedcore.hub.config import access_to

    gate = Gate(host, port, url, user_header, tuple(administrators or ()))
    access = access_to(hub) if hub and not folders else None  # a folder that is named comes before FEDCORE_HUB
    if user_header and (access is None or access.submitter):
        raise InputError("--user-header shows each submitter their own runs. That takes the hub's own login as --hub.")
    if access:
        return _serve(gate, lambda: console_for(HubRuns(access), gate, "Hub"))
    for folder in folders or []:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give a run's, or one that holds runs.")
    return _serve(gate, lambda: console_for(FolderRuns(folders or [Path()]), gate, "This machine"))


@site_commands.command("console")
def site_console(
    file: File,
    host: Host = "127.0.0.1",
    port: Port = 0,
    url: Url = None,
    user_header: UserHeader = None,
    administrators: Administrators = None,
) -> None:
    """Approve runs, see what has left, and review this site's results in a browser. It prints the address."""
    limit_threads()
    (site := load_site(file)).use_its_models()
    from fedcore.console.gate import Gate
    from fedcore.console.site_pages import console_for

    gate = Gate(host, port, url, user_header, tuple(administrators or ()))
    _serve(gate, lambda: console_for(site, gate))


def _serve(gate: "Gate", application: Callable[[], "Application"]) -> None:
    import asyncio

    from fedcore.console.server import serve

    if not gate.is_on_loopback:
        err("Warning: the token and the pages cross the network unencrypted. Put a proxy with TLS in front of it.")
    with stoppable("Stopped."):
        asyncio.run(serve(application(), gate, lambda address: print(address, flush=True)))
