"""A finished run's results, from the broker into a run folder. `fedcore run` and `fedcore pull` both end here."""

from pathlib import Path

from fedcore.bus.codec import decode
from fedcore.errors import FedcoreError, InputError
from fedcore.hub.control import Control, Standing
from fedcore.local.locking import held
from fedcore.local.workspace import ELSEWHERE, Workspace
from fedcore.pipeline import Results
from fedcore.report.folder import write_run_folder


async def results_of(control: Control, standing: Standing) -> Results:
    request, parcel = standing.requested.request, standing.status.results
    if parcel is None:
        advice = "" if standing.has_ended else f' "fedcore watch {request.name}" waits for them.'
        raise FedcoreError(f'The run "{request.name}" has no results: it is {standing.state}.{advice}')
    return decode(Results, await control.hub.kept(request.id).get(parcel))


def save_pulled(run: str, results: Results, out: Path) -> None:
    workspace = Workspace(out)
    workspace.identity()
    with held(out):
        if (workspace.identity() or workspace.claim(results.experiment, {}, run)).id != run:
            raise InputError(f"{out} holds a different run. {ELSEWHERE}")
        write_run_folder(results, out)
