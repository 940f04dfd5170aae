"""`fedcore run`: checks the input, starts the programs, follows the run, and writes its folder."""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedcore.analyses.census.classes import agree_on_classes, agree_on_task
from fedcore.analyses.census.workflow import check_held_out
from fedcore.bus.codec import MalformedError
from fedcore.bus.connection import Login
from fedcore.bus.events import RoundClosed
from fedcore.bus.jetstream import connect
from fedcore.bus.messages import Request
from fedcore.core.aio import first_of, run_sync
from fedcore.core.errors import DamagedFileError, FedcoreError, InputError
from fedcore.core.files import held
from fedcore.data.manifest import Manifest, Skipped, grouped, pooled
from fedcore.data.scanning import spec_of
from fedcore.hub.client import HubClient, RunView, failure_of, request_for
from fedcore.hub.partial_results import HasEndedError, results_so_far
from fedcore.local.deployment import BROKER, Deployment, Logins, supervise
from fedcore.local.dry_run import Estimate, estimate
from fedcore.local.nats_server import find_server
from fedcore.local.processes import Processes, ProgramError, ensure_open_files
from fedcore.local.progress import ProgressLine
from fedcore.local.results import results_of
from fedcore.local.sources import Sources
from fedcore.local.workspace import Identity, Workspace
from fedcore.models.classifier import Upload
from fedcore.models.download import model_folder
from fedcore.models.foundation.catalogue import digests_of, image_text_file
from fedcore.models.gpus import find_gpus
from fedcore.pipeline.results import Results
from fedcore.runs import layout
from fedcore.runs.folder import plot_round, repair, write_results_so_far, write_run_folder
from fedcore.spec.dataset import ProblemName
from fedcore.spec.experiment import Experiment, Spec
from fedcore.spec.loading import experiment_yaml
from fedcore.spec.shortcuts import PATCH_MODEL

MAX_ASKS = 4  # tries at a task that fails. Nobody else will free this machine's memory, so a run that lacks it fails.
MAX_REASONS = 5  # for skipping files, that are printed
# What nats-server says when it cannot start on its store, unless the machine is to blame.
DAMAGED_STORE = re.compile(r"^(?!.*(open files|no space|permission)).*(jetstream|panic)", re.IGNORECASE)
POOL = "(all sites pooled)"  # the site of the centralised baseline. It offers no dataset, so it joins no other round.


def run_locally(
    experiment: Experiment, sources: Sources, out: Path, line: ProgressLine, upload: Upload | None = None
) -> None:
    """Starts a run in `out`, or resumes the same run there. Nothing is made until the input has been checked."""
    if experiment.spec.drift:
        raise InputError('spec.drift is for a hub. On this machine, give "fedcore drift RUN --data PATH".')
    (experiment, sources), workspace = _fitted(experiment, sources), Workspace(out)
    if upload and upload.undoing and upload.undoing.cues:
        sources = sources.with_tester(upload.undoing.site, experiment.spec)
    held_out = check_held_out(sources.paths, experiment.spec)
    pools = [POOL] if "centralised" in (experiment.spec.evaluation.baselines or []) else []
    weights = upload.digest() if upload else None
    sources.check_apart_from(out)
    if earlier := workspace.identity():
        workspace.check_same(earlier, experiment, None, weights)
        if earlier.format == 1:  # its fingerprints are of the splits that fedcore 0.1.0 made
            sources = replace(sources, by_hash_alone=True)
    is_frozen = earlier and not workspace.is_finished and workspace.has_frozen(sources)
    manifests = None if is_frozen else _read_data(sources, experiment.spec, line)
    if not workspace.is_finished or workspace.work.exists():
        ensure_open_files(len(sources.paths) + len(pools))
        _fetch_models(experiment.spec, line)
        server = find_server(line.say)

    with held(out) as lock:
        identity = workspace.identity() or workspace.claim(experiment, manifests or {}, weights=weights)
        workspace.check_same(identity, experiment, manifests, weights)
        if workspace.is_finished:
            _check_finished(workspace, identity, sources, line)
        if not workspace.is_finished:
            workspace.record(identity)
            layout.make_private_folder(out)
            if earlier:
                line.say(f"Resuming the run in {out}.")
            if manifests:
                training = [own for site, own in manifests.items() if site not in held_out]
                workspace.freeze(identity.id, sources, manifests | {pool: pooled(training) for pool in pools})
            request = request_for(experiment, identity.id, MAX_ASKS, *pools)
            federation = _Federation(workspace, sources, pools, experiment.spec, server, lock, request, upload, line)
            outcome = federation.run_or_start_again()
            if isinstance(outcome, RunView):
                raise _failure(outcome, workspace, is_new=earlier is None)
            line.show("Writing the report", 0)
            workspace.write_reviews(identity.id, sources.paths)
            workspace.sync_records()
            write_run_folder(outcome, out, sources.described())
        workspace.tidy()


@dataclass(frozen=True)
class _Federation:
    """The broker, the coordinator and the workers of one run."""

    workspace: Workspace
    sources: Sources
    pools: list[str]
    spec: Spec
    server: Path
    lock: int
    request: Request
    upload: Upload | None
    line: ProgressLine

    def run_or_start_again(self) -> Results | RunView:
        """Runs, and starts again with a new store if the store is damaged.

        The run keeps its id, so the sites record the privacy budget that the repeated steps spend.
        """
        try:
            outcome = self._run()
            if isinstance(outcome, Results) or not ((failure := outcome.status.failure) and failure.store_is_damaged):
                return outcome
        except MalformedError:
            pass
        except ProgramError as error:
            if error.program != BROKER or not DAMAGED_STORE.search(error.last_message):
                raise
        self.line.say("The broker's store is damaged, so the run starts again from its first step.")
        self.workspace.drop_store()
        return self._run()

    def _run(self) -> Results | RunView:
        workspace, paths = self.workspace, self.sources.paths
        deployment = Deployment(workspace.work, Logins.fresh([*paths, *self.pools]))
        sites = [workspace.site(name, {self.spec.dataset: path}) for name, path in paths.items()]
        sites += [workspace.site(pool, {}) for pool in self.pools]
        with Processes(workspace.logs, [self.lock]) as processes:
            workers = deployment.workers(sites, self.spec)
            self.line.say(f"Computing on {find_gpus().in_words()}.")
            for program in (deployment.broker(self.server), deployment.coordinator(), *workers):
                processes.start(program)
            following = self._follow(deployment.logins.hub, processes)
            return run_sync(first_of(following, supervise(processes, workspace.folder, self.line.say)))

    async def _follow(self, login: Login, processes: Processes) -> Results | RunView:
        """Submits the run, and shows and plots its progress. Returns its `RunView` if it cannot go on."""
        self.line.show("Starting", 0)
        async with connect(login) as js:
            client, furthest = HubClient(js), dict[str, float]()
            events = client.events(self.request.id)
            tried_in, has_saved_model = None, False
            request = await client.with_upload(self.request, self.upload)
            await client.runs.ask(request, after=await client.runs.request(request.name))
            async for view in client.follow(request.name):
                status = view.status
                if view.has_ended or (view.is_answered and status.failure):
                    break
                is_due = view.is_answered and not has_saved_model and status.stage != tried_in
                if is_due and await client.hub.journal(request.id).read("tested"):
                    tried_in, has_saved_model = status.stage, await self._save_tested_model(client, view)
                if status.progress > furthest.get(status.stage, -1):
                    furthest[status.stage] = status.progress
                    processes.note_progress()
                async for event in events.unread():
                    with suppress(OSError):  # a full disk pauses the run, and its end writes every round again
                        if isinstance(event, RoundClosed):
                            plot_round(event, self.workspace.folder)
                if status.state == "Suspended":
                    self.line.show("Suspended", 0, "It was suspended in the console, and is resumed there.")
                    continue
                if view.is_answered:
                    self.line.show(status.stage, status.progress, view.message, status.news)
            return await results_of(client, view) if status.results else view

    async def _save_tested_model(self, client: HubClient, view: RunView) -> bool:
        """Writes the model and its metrics once they exist, as the explanations that follow may take hours."""
        request, status = view.requested.request, view.status
        so_far = {"state": "Running", "soFar": {"stage": status.stage, "progress": status.progress, "message": None}}
        local = self.sources.described()
        with suppress(HasEndedError, OSError):  # a full disk pauses the run, and the next stage tries again
            if results := await results_so_far(client.hub, request):
                await asyncio.to_thread(write_results_so_far, results, so_far, self.workspace.folder, local)
                return True
        return False


def _check_finished(workspace: Workspace, identity: Identity, sources: Sources, line: ProgressLine) -> None:
    """Checks a finished run's files, and restores those that it can.

    If another is damaged and the broker's store is still there, it removes the summary, so that the results are
    written again.
    """
    out = workspace.folder
    try:
        restored = repair(out, [experiment_yaml(identity.experiment).encode(), sources.as_json().encode()])
    except DamagedFileError as error:
        if not workspace.work.exists():
            advice = "Put it back from a copy of the run, or run again with another --out."
            raise InputError(f"{error.file} is damaged: {error.reason}. {advice}") from None
        line.say(f"{error.file} is damaged. Writing the results again.")
        (out / layout.SUMMARY).unlink()
        return
    if identity.format > 1:
        workspace.record(identity)
    for path in restored:
        line.say(f"Restored {path}, which was damaged.")
    line.say(f"The run in {out} has already finished.")
    if identity.data is None:
        line.say(f"Without {workspace.private / layout.IDENTITY}, whether it had the same data cannot be told.")


def estimate_locally(experiment: Experiment, sources: Sources, line: ProgressLine, upload: Upload | None) -> Estimate:
    """Checks the input as a run would, and makes no folder."""
    experiment, sources = _fitted(experiment, sources)
    check_held_out(sources.paths, spec := experiment.spec)
    manifests = _read_data(sources, spec, line)
    _fetch_models(spec, line)
    line.show("Timing a few examples", 0)
    task, classes = _task_and_classes(manifests, spec)
    return estimate(spec.model_copy(update={"task": task}), manifests, classes, upload)


def _fitted(experiment: Experiment, sources: Sources) -> tuple[Experiment, Sources]:
    """Leaves out the excluded sites, and fits the Experiment to a simulation at those that remain."""
    sources = sources.without(experiment.spec.participation.exclude or [])
    quorum, sites = experiment.spec.participation.quorum, len(sources.paths)
    if quorum and quorum > sites:
        raise InputError(f"spec.participation.quorum is {quorum}, but there are only {sites} sites. Lower it.")
    return experiment.for_sites(sites), sources


def _task_and_classes(manifests: dict[str, Manifest], spec: Spec) -> tuple[ProblemName, list[str]]:
    task = agree_on_task({site: own.task for site, own in manifests.items()}, spec.task)
    return task, agree_on_classes((own.classes() for own in manifests.values()), spec, task)


def _read_data(sources: Sources, spec: Spec, line: ProgressLine) -> dict[str, Manifest]:
    manifests = sources.scan(spec, lambda what: line.progress_of(f"Reading {what}"))
    data = {path: spec_of(path).path for path in set(sources.paths.values())}  # a dataset file only points to it
    skipped = (
        Skipped(_placed(data[sources.paths[site]], file), why)
        for site, own in manifests.items()
        for file, why in own.skipped
    )
    for text in grouped(sorted(skipped), MAX_REASONS):
        line.say(f"Skipping {text}")
    warnings = ((sources.paths[site], one) for site in manifests for one in manifests[site].warnings)
    for path, warning in dict.fromkeys(warnings):
        line.say(f"Warning about {path}: {warning}")
    _task_and_classes(manifests, spec)
    return manifests


def _placed(path: Path, file: str) -> str:
    return str(path / file) if os.path.lexists(path / file) else f"{path}, {file}"


def _fetch_models(spec: Spec, line: ProgressLine) -> None:
    if spec.sums_embeddings:
        line.show("Finding the models (a first run downloads them)", 0)
    if spec.uses_patch_model:
        model_folder(PATCH_MODEL)
    if spec.concepts:
        digests_of(spec.concepts)
        if spec.concepts.named:
            with suppress(InputError):  # the run goes on without names, and says why
                image_text_file(spec.concepts)


def _failure(view: RunView, workspace: Workspace, is_new: bool) -> FedcoreError:
    """The error for a run that cannot go on. It also clears away what the next command must not resume."""
    if view.has_ended:
        workspace.drop_store()
        return FedcoreError("The run was cancelled in the console. The same command starts it again.")
    failure = failure_of(view)
    if not isinstance(failure, InputError):
        again = f"The same command resumes. To start afresh, delete {workspace.work} first."
        return FedcoreError(f"{failure}\nThe logs are in {workspace.logs}. {again}")
    if is_new and not view.status.checks_passed:
        workspace.give_up()
    return failure
