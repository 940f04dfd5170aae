"""`fedcore run`: checks the input, starts the programs, follows the run, and writes its folder."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedcore.analyses.census.workflow import agree_on_classes, check_held_out
from fedcore.bus.codec import MalformedError
from fedcore.bus.messages import Request
from fedcore.core.aio import first_of, to_the_end
from fedcore.core.errors import DamagedFileError, FedcoreError, InputError
from fedcore.core.files import held
from fedcore.data.manifest import Manifest, Progress, pooled
from fedcore.hub.client import RunView, failure_of, request_for
from fedcore.local.deployment import BROKER, Deployment, Logins, supervise
from fedcore.local.dry_run import Estimate, estimate
from fedcore.local.following import Watcher, follow
from fedcore.local.nats_server import find_server
from fedcore.local.processes import Processes, ProgramError, ensure_open_files
from fedcore.local.sources import Sources
from fedcore.local.workspace import Identity, Workspace
from fedcore.models.classifier import Upload
from fedcore.models.foundation.catalogue import digests_of, image_text_file
from fedcore.pipeline.results import Results
from fedcore.runs import layout
from fedcore.runs.folder import repair, write_run_folder
from fedcore.spec.experiment import Experiment, Spec
from fedcore.spec.loading import experiment_yaml

MAX_ASKS = 4  # nobody else will free this machine's memory, so a run that lacks it should fail
MAX_NAMED = 5
# What nats-server says when it cannot start on its store, unless the machine is to blame.
DAMAGED_STORE = re.compile(r"^(?!.*(open files|no space|permission)).*(jetstream|panic)", re.IGNORECASE)
POOL = "(all sites pooled)"  # it offers no dataset, so it never joins the federation


def run_locally(
    experiment: Experiment, sources: Sources, out: Path, watcher: Watcher, upload: Upload | None = None
) -> None:
    """Starts a run in `out`, or resumes the same run there. Nothing is made until the input has been checked."""
    (experiment, sources), workspace = _fitted(experiment, sources), Workspace(out)
    held_out = check_held_out(sources.paths, experiment.spec)
    pools = [POOL] if "centralised" in (experiment.spec.evaluation.baselines or []) else []
    weights = upload.digest() if upload else None
    sources.check_apart_from(out)
    if earlier := workspace.identity():
        workspace.check_same(earlier, experiment, None, weights)
    is_frozen = earlier and not workspace.is_finished and workspace.has_frozen(sources)
    manifests = None if is_frozen else _read_data(sources, experiment.spec, watcher)
    if not workspace.is_finished or workspace.work.exists():
        ensure_open_files(len(sources.paths) + len(pools))
        _fetch_models(experiment.spec, watcher)
        server = find_server(watcher.say)

    with held(out) as lock:
        identity = workspace.identity() or workspace.claim(experiment, manifests or {}, weights=weights)
        workspace.check_same(identity, experiment, manifests, weights)
        if workspace.is_finished:
            _check_finished(workspace, identity, sources, watcher)
        if not workspace.is_finished:
            workspace.record(identity)
            layout.make_private_folder(out)
            if earlier:
                watcher.say(f"Resuming the run in {out}.")
            if manifests:
                together = {
                    pool: pooled(manifests[site] for site in manifests if site not in held_out) for pool in pools
                }
                workspace.freeze(identity.id, sources, manifests | together)
            request = request_for(experiment, identity.id, MAX_ASKS, *pools)
            federation = _Federation(workspace, sources, pools, experiment.spec, server, lock)
            outcome = federation.run_or_start_again(request, upload, watcher)
            if isinstance(outcome, RunView):
                raise _failure(outcome, workspace, is_new=earlier is None)
            watcher.show("Writing the report", 0)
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

    def run_or_start_again(self, request: Request, upload: Upload | None, watcher: Watcher) -> Results | RunView:
        """Runs, and starts again with a new store if the store is damaged.

        The run keeps its id, so the sites record the privacy budget that the repeated steps spend.
        """
        try:
            outcome = self._run(request, upload, watcher)
            if isinstance(outcome, Results) or not ((failure := outcome.status.failure) and failure.store_is_damaged):
                return outcome
        except MalformedError:
            pass
        except ProgramError as error:
            if error.program != BROKER or not DAMAGED_STORE.search(error.last_message):
                raise
        watcher.say("The broker's store is damaged, so the run starts again from its first step.")
        self.workspace.drop_store()
        return self._run(request, upload, watcher)

    def _run(self, request: Request, upload: Upload | None, watcher: Watcher) -> Results | RunView:
        workspace, paths, out = self.workspace, self.sources.paths, self.workspace.folder
        deployment = Deployment(workspace.work, Logins.fresh([*paths, *self.pools]))
        sites = [workspace.site(name, {self.spec.dataset: path}) for name, path in paths.items()]
        sites += [workspace.site(pool, {}) for pool in self.pools]
        with Processes(workspace.logs, [self.lock]) as processes:
            workers = deployment.workers(sites, self.spec)
            for program in (deployment.broker(self.server), deployment.coordinator(), *workers):
                processes.start(program)
            login, local = deployment.logins.hub, self.sources.described()
            following = follow(login, request, upload, processes, watcher, out, local)
            return to_the_end(first_of(following, supervise(processes, out, watcher.say)))


def _check_finished(workspace: Workspace, identity: Identity, sources: Sources, watcher: Watcher) -> None:
    """Repairs a finished run's folder. While the broker's store is still there, it marks the run as unfinished."""
    out = workspace.folder
    try:
        restored = repair(out, [experiment_yaml(identity.experiment).encode(), sources.as_json().encode()])
    except DamagedFileError as error:
        if not workspace.work.exists():
            advice = "Put it back from a copy of the run, or run again with another --out."
            raise InputError(f"{error.file} is damaged: {error.reason}. {advice}") from None
        watcher.say(f"{error.file} is damaged. Writing the results again.")
        (out / layout.SUMMARY).unlink()
        return
    if identity.format > 1:
        workspace.record(identity)
    for path in restored:
        watcher.say(f"Restored {path}, which was damaged.")
    watcher.say(f"The run in {out} has already finished.")
    if identity.data is None:
        watcher.say(f"Without {workspace.private / layout.IDENTITY}, whether it had the same data cannot be told.")


def estimate_locally(experiment: Experiment, sources: Sources, watcher: Watcher, upload: Upload | None) -> Estimate:
    """Checks the input as a run would, and makes no folder."""
    experiment, sources = _fitted(experiment, sources)
    check_held_out(sources.paths, spec := experiment.spec)
    manifests = _read_data(sources, spec, watcher)
    _fetch_models(spec, watcher)
    watcher.show("Timing a few examples", 0)
    return estimate(spec, manifests, _classes_of(manifests, spec), upload)


def _fitted(experiment: Experiment, sources: Sources) -> tuple[Experiment, Sources]:
    sources = sources.without(experiment.spec.participation.exclude or [])
    quorum, sites = experiment.spec.participation.quorum, len(sources.paths)
    if quorum and quorum > sites:
        raise InputError(f"spec.participation.quorum is {quorum}, but there are only {sites} sites. Lower it.")
    return experiment.for_sites(sites), sources


def _classes_of(manifests: dict[str, Manifest], spec: Spec) -> list[str]:
    return agree_on_classes(({example.label for example in own.examples} for own in manifests.values()), spec)


def _read_data(sources: Sources, spec: Spec, watcher: Watcher) -> dict[str, Manifest]:
    def progress_of(what: str) -> Progress:
        return lambda done, total: watcher.show(f"Reading {what}", done / total)

    manifests = sources.scan(spec, progress_of)
    skipped = sorted(
        (_placed(sources.paths[site], file), why) for site in manifests for file, why in manifests[site].skipped
    )
    for place, reason in skipped[:MAX_NAMED]:
        watcher.say(f"Skipping {place}: {reason}.")
    if len(skipped) > MAX_NAMED:
        watcher.say(f'Skipping {len(skipped) - MAX_NAMED} more files. "fedcore data check PATH" lists them all.')
    for path, warning in dict.fromkeys(
        (sources.paths[site], one) for site in manifests for one in manifests[site].warnings
    ):
        watcher.say(f"Warning about {path}: {warning}")
    _classes_of(manifests, spec)
    return manifests


def _placed(path: Path, file: str) -> str:
    return str(path / file) if os.path.lexists(path / file) else f"{path}, {file}"


def _fetch_models(spec: Spec, watcher: Watcher) -> None:
    if spec.concepts:
        watcher.show("Finding the models (a first run downloads them)", 0)
        digests_of(spec.concepts)
        if spec.concepts.named:
            with suppress(InputError):  # the run goes on without names, and says why
                image_text_file(spec.concepts)


def _failure(view: RunView, workspace: Workspace, is_new: bool) -> FedcoreError:
    failure = failure_of(view)
    if not isinstance(failure, InputError):
        again = f"The same command resumes. To start afresh, delete {workspace.work} first."
        return FedcoreError(f"{failure}\nThe logs are in {workspace.logs}. {again}")
    if is_new and not view.status.checks_passed:
        workspace.give_up()
    return failure
