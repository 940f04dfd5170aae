"""A run's report at any time: from its folder once it has finished, and from its hub until then."""

from pathlib import Path

from fedcore.bus.blobs import DamagedError
from fedcore.bus.link import connect
from fedcore.errors import FedcoreError, InputError
from fedcore.hub.address import HUB_SETTINGS, login_for
from fedcore.hub.conductor import replaying
from fedcore.hub.control import Control, Standing
from fedcore.hub.interim import results_so_far
from fedcore.local.locking import is_held
from fedcore.local.pulling import store_has_lost
from fedcore.local.sources import Sources
from fedcore.local.workspace import Workspace
from fedcore.report.folder import REPORT, SUMMARY_SO_FAR, rebuild_report, write_report_so_far, write_results_so_far
from fedcore.results import Results
from fedcore.values import Json
from fedcore.waiting import to_the_end


def report_on(folder: Path) -> Path:
    workspace = Workspace(folder)
    if not workspace.is_finished and (workspace.work / HUB_SETTINGS).exists() and (identity := workspace.identity()):
        if not is_held(folder):
            if (folder / SUMMARY_SO_FAR).exists():
                return rebuild_report(folder)
            raise InputError(f"The run in {folder} is stopped. Give the command that began it again to resume.")
        try:
            standing, results = to_the_end(_ask_its_hub(workspace, identity.experiment.metadata.name))
            write_report_so_far(results, _progress(standing), folder, Sources.load(workspace.sources).described())
        except FedcoreError:
            if not workspace.is_finished:
                raise
        if not workspace.is_finished:  # else the run's own report may just have been overwritten
            return folder / REPORT
    return rebuild_report(folder)


async def so_far(control: Control, name: str) -> tuple[Standing, Results]:
    standing = await control.find(name)
    if standing.has_ended:
        raise FedcoreError(f'The run "{name}" has just ended: it is {standing.state}. Give the command again.')
    try:
        results = await replaying(lambda: results_so_far(control.hub, standing.requested.request))
    except DamagedError as error:
        raise store_has_lost(name, error) from None
    if results is None:
        raise FedcoreError(f'The run "{name}" has nothing to report yet. Try again once it has counted its data.')
    return standing, results


def write_so_far(standing: Standing, results: Results, folder: Path) -> None:
    """Writes an unfinished run's report, and its last committed model if it has one. The caller holds the lock."""
    if Workspace(folder).is_finished:  # the hub has been restored from a backup since
        raise InputError(f"{folder} already holds the finished run, which the hub does not. Give another --out.")
    write = write_results_so_far if results.has_usable_model else write_report_so_far
    write(results, _progress(standing), folder, None)


def _progress(standing: Standing) -> Json:
    stands = {"stage": standing.status.stage, "progress": standing.status.progress, "message": standing.message}
    return {"state": standing.state, "soFar": stands}


async def _ask_its_hub(workspace: Workspace, name: str) -> tuple[Standing, Results]:
    async with connect(login_for(str(workspace.work)), is_patient=False) as link:
        return await so_far(Control(link), name)
