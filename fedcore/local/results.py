"""Fetches a run's results from its hub into a run folder, for `fedcore run`, `fedcore pull` and `fedcore report`.

A report can be written at any time: from the folder once the run has finished, and from the hub until then.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcore.analyses.concepts.findings import Concept
from fedcore.bus.blobs import DamagedError
from fedcore.bus.codec import decode
from fedcore.bus.events import DriftChecked
from fedcore.bus.jetstream import connect
from fedcore.bus.messages import Released, Verdict
from fedcore.core.aio import run_sync
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.files import held, is_held, write_whole
from fedcore.core.values import Json
from fedcore.hub.client import HubClient, RunView
from fedcore.hub.config import HUB_SETTINGS, login_for
from fedcore.hub.partial_results import results_so_far
from fedcore.hub.run_controller import replaying
from fedcore.local.sources import Sources
from fedcore.local.workspace import ELSEWHERE, Workspace
from fedcore.pipeline.results import Results
from fedcore.runs.folder import rebuild_report, write_report_so_far, write_results_so_far, write_run_folder
from fedcore.runs.layout import DRIFT_CHECKS, REPORT, SUMMARY_SO_FAR


async def fetch(client: HubClient, name: str, so_far: bool = False) -> tuple[RunView, Results | list[DriftChecked]]:
    """A run's results or, for a schedule, its checks for drift so far."""
    request = (view := await client.find(name)).requested.request
    if "drift" in json.loads(request.experiment)["spec"]:
        return view, [one async for one in client.events(request.id).unread() if isinstance(one, DriftChecked)]
    return await fetch_so_far(client, name) if so_far and not view.has_ended else (view, await results_of(client, view))


def write_fetched(view: RunView, results: Results | list[DriftChecked], folder: Path) -> None:
    request = view.requested.request
    if not isinstance(results, Results):
        checks = [one.model_dump(exclude={"kind"}) for one in results]
        write_whole(folder / DRIFT_CHECKS, json.dumps({"format": 1, "name": request.name, "checks": checks}, indent=1))
        return
    with claimed(request.id, results, folder):
        if view.has_ended:
            write_run_folder(results, folder)
        else:
            write_so_far(view, results, folder)


async def results_of(client: HubClient, view: RunView) -> Results:
    request, ref = view.requested.request, view.status.results
    if ref is None:
        what = "says why" if view.status.failure else "waits for them"
        advice = "" if view.has_ended else f' "fedcore watch {request.name}" {what}.'
        raise FedcoreError(f'The run "{request.name}" has no results: it is {view.state}.{advice}')
    try:
        stored = await client.hub.kept(request.id).get(ref)
    except DamagedError as error:
        raise _store_has_lost(request.name, error) from None
    return await _with_releases(decode(Results, stored), client, request.id)


@contextmanager
def claimed(run: str, results: Results, out: Path) -> Iterator[None]:
    """Locks `out` for this run's results. It must be a new folder, or already this run's."""
    workspace = Workspace(out)
    workspace.identity()
    with held(out):
        if (identity := workspace.identity() or workspace.claim(results.experiment, {}, run)).id != run:
            raise InputError(f"{out} holds a different run. {ELSEWHERE}")
        workspace.record(identity)
        yield


def report_on(folder: Path) -> Path:
    """Writes a run's report and returns its path. For a run that is under way, it asks that run's broker."""
    workspace = Workspace(folder)
    if not workspace.is_finished and (workspace.work / HUB_SETTINGS).exists() and (identity := workspace.identity()):
        if not is_held(folder):
            if (folder / SUMMARY_SO_FAR).exists():
                return rebuild_report(folder)
            raise InputError(f"The run in {folder} is stopped. Give the command that began it again to resume.")
        try:
            view, results = run_sync(_ask_its_hub(workspace, identity.experiment.metadata.name))
            write_report_so_far(results, _progress(view), folder, Sources.load(workspace.sources).described())
        except FedcoreError:
            if not workspace.is_finished:
                raise
        if not workspace.is_finished:  # else the run's own report may just have been overwritten
            return folder / REPORT
    return rebuild_report(folder)


async def fetch_so_far(client: HubClient, name: str) -> tuple[RunView, Results]:
    view = await client.find(name)
    if view.has_ended:
        raise FedcoreError(f'The run "{name}" has just ended: it is {view.state}. Give the command again.')
    try:
        results = await replaying(lambda: results_so_far(client.hub, view.requested.request))
    except DamagedError as error:
        raise _store_has_lost(name, error) from None
    if results is None:
        raise FedcoreError(f'The run "{name}" has nothing to report yet. Try again once it has counted its data.')
    return view, results


def write_so_far(view: RunView, results: Results, folder: Path) -> None:
    """Writes an unfinished run's report, and its last committed model if it has one. The caller holds the lock."""
    if Workspace(folder).is_finished:  # so the hub has been restored from an older backup
        raise InputError(f"{folder} already holds the finished run, which the hub does not. Give another --out.")
    write = write_results_so_far if results.has_usable_model else write_report_so_far
    write(results, _progress(view), folder, None)


async def _with_releases(results: Results, client: HubClient, run: str) -> Results:
    """Adds the names, pictures and verdicts that the sites have released since the run ended."""
    if not ((findings := results.findings) or results.search):
        return results
    concepts = {concept.id: concept for concept in findings.concepts} if findings else {}
    verdicts: dict[str, dict[str, Verdict]] = {}
    for site in results.census.keeping_results:
        async for released in client.hub.released(site, run):
            for cue, verdict in (released.verdicts or {}).items():
                verdicts.setdefault(cue, {})[site] = verdict
            for name in concepts.keys() & {*released.names, *dict(released.pictures)}:
                concepts[name] = _with_release(concepts[name], site, released)
    findings = findings and findings.model_copy(update={"concepts": list(concepts.values())})
    return results.model_copy(update={"findings": findings, "verdicts": verdicts})


def _with_release(concept: Concept, site: str, released: Released) -> Concept:
    named = concept.named_at | {site: released.names.get(concept.id, concept.named_at.get(site, ""))}
    pictures = [(site, jpeg) for name, jpeg in released.pictures if name == concept.id]
    changes = {
        "named_at": {by: name for by, name in named.items() if name},
        "gallery": list(dict.fromkeys([*concept.gallery, *pictures])),
    }
    return concept.model_copy(update=changes)


def _store_has_lost(name: str, error: DamagedError) -> DamagedError:
    return DamagedError(f'The hub\'s store has lost part of the run "{name}". {error} Restore the hub from a backup.')


def _progress(view: RunView) -> Json:
    progress = {"stage": view.status.stage, "progress": view.status.progress, "message": view.message}
    return {"state": view.state, "soFar": progress}


async def _ask_its_hub(workspace: Workspace, name: str) -> tuple[RunView, Results]:
    async with connect(login_for(str(workspace.work)), retry_forever=False) as js:
        return await fetch_so_far(HubClient(js), name)
