"""The commands that run a hub, and that submit, follow and control its runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.common import AsJson, Code, HubOption, at, err, out, print_json, stoppable
from fedcore.cli.run import print_outcome
from fedcore.core.errors import FedcoreError, InputError

if TYPE_CHECKING:
    from fedcore.bus.messages import DesiredState
    from fedcore.bus.ownership import Ownership, Rights
    from fedcore.hub.client import HubClient, RunView

ANSWER_WITHIN = 8.0  # seconds; enough for a takeover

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
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default the last one, or any.")] = None,
    workers: Annotated[bool, typer.Option(help="Without, start each site's fedcore-worker yourself.")] = True,
    address: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Let sites on other machines in by this name, with TLS.")
    ] = None,
    websocket: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=1, max=65535, help="With --address: also take wss:// there, as on 443."),
    ] = None,
    consent: Annotated[
        list[str] | None,
        typer.Option(metavar="updates|gradients", help="What the sites of --site consent to, until others join."),
    ] = None,
    code: Code = None,
) -> None:
    """Run a broker, coordinators and workers until stopped. The same command takes up their runs again."""
    from fedcore.local import hub_server

    with stoppable("Stopped. The same command takes up its runs again."):
        options = hub_server.Options(coordinators, workers, port, address, websocket, consent or [])
        hub_server.run_hub(folder, site or [], options, err)


@commands.command()
def submit(file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml")], hub: HubOption = None) -> None:
    """Ask a hub to run an Experiment, and print its name."""
    from fedcore.local.code_files import with_code_pinned
    from fedcore.local.uploads import files_of
    from fedcore.spec.experiment import check_can_pool
    from fedcore.spec.loading import load_experiment

    experiment = with_code_pinned(load_experiment(file), file.parent)
    check_can_pool(experiment.spec.evaluation, pool=None)
    name, upload = experiment.metadata.name, files_of(experiment, file.parent, err)
    is_new = at(hub, lambda client: client.submit(experiment, upload))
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
        return await client.everything() if name is None else [await client.find(name)]

    found = at(hub, look)
    if as_json:
        rows = [printing.as_json(view) for view in found]
        print_json(rows if name is None else rows[0])
    elif name is None:
        printing.print_table(found)
    else:
        printing.print_one(found[0])


@commands.command()
def watch(name: Name, hub: HubOption = None) -> None:
    """Follow a run until it ends. The status is 0 if it succeeded."""
    until_success(name, hub)
    out(f'{name} has succeeded. "fedcore pull {name} --out RUN" fetches its model and report.')


def until_success(name: str, hub: str | None) -> None:
    from fedcore.hub.client import failure_of
    from fedcore.local.progress import ProgressLine

    async def follow(client: "HubClient") -> "RunView":
        with ProgressLine() as line:
            async for view in client.retrying_forever().follow(name):
                if view.has_ended or view.state == "Failed":
                    break
                stage = view.status.stage if view.state in ("Running", "Waiting") else view.state
                line.show(stage, view.status.progress, view.message, view.status.news)
        return view

    last = at(hub, follow)
    if last.state == "Failed":
        failure = failure_of(last)
        raise type(failure)(f'{failure}\nOnce that is put right, "fedcore resume {name}" goes on from there.')
    if last.state == "Cancelled":
        raise FedcoreError(f'The run "{name}" was cancelled.')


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
) -> None:
    """Write a finished run's model, summary and report into a run folder."""
    from fedcore.local.results import claimed, fetch_so_far, results_of, write_so_far
    from fedcore.pipeline.results import Results
    from fedcore.runs.folder import write_run_folder
    from fedcore.runs.layout import MODEL, REPORT

    async def fetch(client: "HubClient") -> tuple["RunView", Results]:
        if so_far and not (await client.find(name)).has_ended:
            return await fetch_so_far(client, name)
        return (view := await client.find(name)), await results_of(client, view)

    view, results = at(hub, fetch)
    with claimed(view.requested.request.id, results, folder):
        if not view.has_ended:
            write_so_far(view, results, folder)
            if results.has_usable_model:
                out(f"Model so far: {folder / MODEL}")
            else:
                err("No round of training has been committed yet, so there is no model.")
            return out(f"Report so far: {folder / REPORT}")
        write_run_folder(results, folder)
    print_outcome(folder)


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
