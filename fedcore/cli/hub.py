"""The commands that run a hub, and that submit, follow and control its runs."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.common import AsJson, Code, From, HubOption, Mlflow, at, err, out, print_json, stoppable
from fedcore.cli.run import log_to_mlflow, print_outcome
from fedcore.core.errors import FedcoreError, InputError

if TYPE_CHECKING:
    from fedcore.bus.messages import DesiredState
    from fedcore.bus.ownership import Ownership, Rights
    from fedcore.hub.client import HubClient, RunView

ANSWER_WITHIN = 8.0  # seconds, which is enough for another coordinator to take the run over

Name = Annotated[str, typer.Argument(metavar="NAME", help="The Experiment's metadata.name.")]
commands = typer.Typer()
hub_app = typer.Typer(no_args_is_help=True, help="Keep a hub running on this machine.")


@hub_app.command("run")
def run_hub(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Keeps the hub's runs and passwords.")],
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="A site's dataset, named as PATH's last part. Repeat it."),
    ] = None,
    coordinators: Annotated[int, typer.Option(min=1, max=9, help="How many replicas.")] = 2,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default the last one used, or a free one.")
    ] = None,
    workers: Annotated[bool, typer.Option(help="With --no-workers, start each site's worker yourself.")] = True,
    address: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Let sites on other machines in by this name, with TLS.")
    ] = None,
    websocket: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=1, max=65535, help="With --address: also serve wss:// on this port."),
    ] = None,
    consent: Annotated[
        list[str] | None,
        typer.Option(metavar="updates|gradients", help="What the sites of --site consent to, until others join."),
    ] = None,
    code: Code = None,
    webhook: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="FEDCORE_WEBHOOK", help="Is notified when a run waits, stalls or ends."),
    ] = None,
) -> None:
    """Run a broker, coordinators and workers until stopped. The same command takes up their runs again."""
    from fedcore.core.webhook import checked_address
    from fedcore.local import hub_server

    try:
        webhook = checked_address(webhook) if webhook else None
    except ValueError as error:
        raise InputError(f"--webhook {error}") from None
    with stoppable("Stopped. The same command takes up its runs again."):
        options = hub_server.Options(coordinators, workers, port, address, websocket, consent or [], webhook)
        hub_server.run_hub(folder, site or [], options, err)


@commands.command()
def submit(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml")], hub: HubOption = None, earlier: From = None
) -> None:
    """Ask a hub to run an Experiment, and print its name, or those of a sweep's runs."""
    from fedcore.local.planning import planned, submit_all
    from fedcore.spec.sweep import load_variants

    runs = list(planned(load_variants(file), file.parent, earlier, err))
    for name, is_new in at(hub, lambda client: submit_all(client, runs)).items():
        err(f'{"Submitted" if is_new else "The hub already has this Experiment"}. "fedcore watch {name}" follows it.')
        out(name)


@commands.command()
def status(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="By default, every run.")] = None,
    hub: HubOption = None,
    as_json: AsJson = False,
) -> None:
    """Show how a hub's runs stand, and what each is waiting for."""
    from fedcore.cli import status as printing

    async def look(client: "HubClient") -> list["RunView"]:
        return await client.list_runs() if name is None else [await client.find(name)]

    found = at(hub, look)
    if as_json:
        rows = [view.as_written() for view in found]
        print_json(rows if name is None else rows[0])
    elif name is None:
        printing.print_table(found)
    else:
        printing.print_one(found[0])


@commands.command()
def watch(name: Name, hub: HubOption = None) -> None:
    """Follow a run until it ends. The exit status is 0 if it succeeded."""
    until_success(name, hub)
    out(f'{name} has succeeded. "fedcore pull {name} --out RUN" fetches its results.')


def until_success(name: str, hub: str | None) -> None:
    """Shows a run's progress until it succeeds. Raises if it fails or is cancelled."""
    from fedcore.local.progress import ProgressLine

    def show(view: "RunView") -> None:
        stage = view.status.stage if view.state in ("Running", "Waiting") else view.state
        line.show(stage, view.status.progress, view.message, view.status.news)

    async def follow(client: "HubClient") -> None:
        with line:
            await client.until_success(name, show)
            with suppress(FedcoreError):  # the run has succeeded, even if it is deleted before this read
                line.tell((await client.find(name)).status.news)  # of its last step, such as a last check for drift

    line = ProgressLine()
    at(hub, follow)


@commands.command()
def suspend(name: Name, hub: HubOption = None) -> None:
    """Pause a run. The sites finish the tasks that they have, and nothing is lost."""
    _request_state(hub, name, "suspend")


@commands.command()
def resume(name: Name, hub: HubOption = None) -> None:
    """Go on with a run that is suspended or has failed."""
    _request_state(hub, name, "run")


@commands.command()
def cancel(name: Name, hub: HubOption = None) -> None:
    """End a run for good, and free what it stored."""
    _request_state(hub, name, "cancel")


@commands.command()
def pull(
    name: Name,
    folder: Annotated[Path, typer.Option("--out", metavar="RUN", help="The run folder.")],
    hub: HubOption = None,
    so_far: Annotated[
        bool,
        typer.Option("--so-far", help="If it has not finished, write its last committed model and its report so far."),
    ] = False,
    mlflow: Mlflow = None,
) -> None:
    """Write a finished run's model, summary and report into a run folder, or a schedule's checks for drift."""
    from fedcore.local.results import fetch, write_fetched
    from fedcore.pipeline.results import Results
    from fedcore.runs.layout import DRIFT_CHECKS, MODEL, REPORT
    from fedcore.runs.mlflow import tracking_address

    store = tracking_address(mlflow)
    view, results = at(hub, lambda client: fetch(client, name, so_far))
    write_fetched(view, results, folder)
    if not isinstance(results, Results):
        out(f"Checks: {folder / DRIFT_CHECKS}")
    elif view.has_ended:
        print_outcome(folder)
        log_to_mlflow(folder, store)
    else:
        if results.has_usable_model:
            out(f"Model so far: {folder / MODEL}")
        else:
            err("No round of training has been committed yet, so there is no model.")
        out(f"Report so far: {folder / REPORT}")


@commands.command()
def delete(name: Name, hub: HubOption = None) -> None:
    """Remove a run that has ended from a hub, with its results. Pull them first."""
    at(hub, lambda client: client.delete(name))
    out(f"{name}: Deleted")


@commands.command()
def share(
    name: Name,
    submitter: Annotated[
        str | None, typer.Argument(metavar="[SUBMITTER]", help="Without one, show who has the run.")
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="They can show and pull it, but not steer it.")
    ] = False,
    hub: HubOption = None,
) -> None:
    """Let another submitter read and steer a run. Only its own submitter and the hub's administrator can."""
    _share(hub, name, submitter, "read" if read_only else "steer")


@commands.command()
def unshare(name: Name, submitter: Annotated[str, typer.Argument(metavar="SUBMITTER")], hub: HubOption = None) -> None:
    """Take a run away from someone with whom it was shared. They keep what they have pulled."""
    _share(hub, name, submitter, "none")


def _share(hub: str | None, name: str, submitter: str | None, rights: "Rights") -> None:
    from fedcore.bus.subjects import is_site_name
    from fedcore.cli.status import print_ownership

    async def change(client: "HubClient") -> "Ownership":
        run = (await client.find(name)).requested.request.id
        before = await client.owners.of(run)
        if submitter is None:
            return before
        if rights == "none" and submitter not in [person.name for person in before.shared_with]:
            raise InputError(f'The run is not shared with "{submitter}". "fedcore share {name}" shows who has it.')
        await client.share(run, submitter, rights)
        return await client.owners.of(run)

    if submitter is not None and not is_site_name(submitter):
        raise InputError(f"No submitter can be called {submitter!r:.80}.")
    print_ownership(at(hub, change))


def _request_state(hub: str | None, name: str, desired: "DesiredState") -> None:
    from fedcore.cli.status import print_headline

    async def ask(client: "HubClient") -> "RunView":
        await client.set_desired_state(name, desired)
        return await client.answer(name, ANSWER_WITHIN)

    view = at(hub, ask)
    print_headline(view)
    if desired == "cancel" and view.state == "Succeeded":
        raise InputError(f'The run finished first. "fedcore delete {name}" removes it.')
