"""Preflight checks: whether a site has the data, models, disk space and policy to finish a run.

The worker makes them before it answers the census. `fedcore site check` makes them too, and also logs in to the hub.
That command sends nothing about the data.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from fedcore.analyses.attribution.base import attribution_named
from fedcore.analyses.census.geometry import MAX_SIDE
from fedcore.analyses.external import analyses_of
from fedcore.bus.connection import CredentialsError
from fedcore.bus.jetstream import connect
from fedcore.bus.messages import incompatibility
from fedcore.bus.site_side import SiteSide
from fedcore.bus.websocket import proxy_for, without_password
from fedcore.core.aio import run_sync
from fedcore.core.errors import FedcoreError, InputError, suggestion
from fedcore.core.own_code import check_available, listed_source, reference_in
from fedcore.data.manifest import Manifest, Progress
from fedcore.data.patients import count_patients
from fedcore.data.raster import Geometry
from fedcore.data.readers.volumes import check_extra
from fedcore.data.scanning import scan
from fedcore.data.small_groups import without_groups_below
from fedcore.models.download import model_folder
from fedcore.models.foundation.catalogue import digests_of
from fedcore.models.foundation.plugins import is_plugin, release_of
from fedcore.models.gpus import find_gpus
from fedcore.models.offline_bundle import SUMS, check_digests
from fedcore.pipeline import privacy_budget
from fedcore.protocol.disclosures import Ask, RefusalError, Work, asks_of
from fedcore.site.budget import Budget
from fedcore.site.config import SiteFile, SiteSettings
from fedcore.spec.experiment import Spec
from fedcore.spec.model import USUAL_SIZE
from fedcore.spec.shortcuts import PATCH_MODEL

MIN_CHECKED_BYTES = 64 * 2**20  # a run that needs fewer is not checked: on a full disk it waits for space.
BYTES_PER_SEGMENTED_IMAGE = 2**17  # for its masks and embeddings
BYTES_OF_PATCHES = 200_000  # for each image
LOW_DISK_BYTES = 10**9
NEVER_STARTED = "If it is up to date, none of its coordinators has started yet."


def check_run(site: SiteSettings, spec: Spec, manifest: Manifest) -> dict[str, str]:
    """The kinds of work that the site declines, with its reasons. Raises if the run cannot go on without them."""
    if manifest.task == "segmentation" and spec.model.preprocessing.resize:
        check_extra()
    check_disk(site, spec, manifest)
    check_budget(site, spec, manifest)
    declined = dict(objections(site, spec, with_optional=True))
    needed = [error for work, error in declined.items() if not asks_of(spec)[work].is_optional]
    if needed and spec.participation.quorum is None:
        kind = InputError if all(isinstance(error, InputError) for error in needed) else FedcoreError
        raise kind(" ".join(dict.fromkeys(map(str, needed))))
    return {work: str(error)[:1000] for work, error in declined.items()}


def objections(
    site: SiteSettings, spec: Spec, loads_weights: bool = True, with_optional: bool = False
) -> Iterator[tuple[Work, FedcoreError]]:
    """Each kind of work in the Experiment that the policy forbids or that needs something not installed.

    With `loads_weights` it also finds the foundation models' weights, and so downloads those that are missing.
    """
    for work, ask in _asked_of(site, spec).items():
        if ask.is_optional and not with_optional:
            continue
        try:
            is_noised = bool(ask.noise) and spec.privacy.level == "record"
            site.policy.check_work(work, ask.models, bool(spec.privacy.secure_aggregation), is_noised)
            _check_installed(work, spec, loads_weights)
        except FedcoreError as error:
            yield work, error


def check_disk(site: SiteSettings, spec: Spec, manifest: Manifest) -> None:
    side = spec.model.image_size or USUAL_SIZE
    example_bytes = 4 * spec.model.max_tokens if manifest.has_texts else 3 * side**2
    used = [example for example in manifest.examples if spec.train or example.split != "train"]
    max_segmented = spec.concepts.images_per_class * len(manifest.classes()) if spec.concepts else 0
    segmented = min(len(manifest.examples), max_segmented)
    patched = min(len(manifest.examples), spec.shortcuts.images) if spec.shortcuts and spec.seeks_regions else 0
    for folder, needed in [
        (
            site.state,
            sum(_bytes_of(one.geometry, manifest) or example_bytes for one in used) + patched * BYTES_OF_PATCHES,
        ),
        (site.cache, segmented * BYTES_PER_SEGMENTED_IMAGE),
    ]:
        if needed > max(free := free_bytes(folder), MIN_CHECKED_BYTES):
            raise FedcoreError(
                f"Its disk has {free / 10**9:.1f} GB free, and the run needs about {needed / 10**9:.1f}. "
                "Free some space, or lower spec.model.imageSize."
            )


def _bytes_of(geometry: Geometry | None, manifest: Manifest) -> int | None:
    """The bytes that a prepared volume takes on disk, or None for any other example.

    A volume is stored in 16 bits: for a segmenter at about its own size and with its mask, or else as one window.
    """
    if not geometry or len(geometry.shape) < 3:
        return None
    voxels = math.prod(geometry.shape)
    return 2 * (geometry.channels + 1) * (voxels if manifest.task == "segmentation" else min(voxels, MAX_SIDE**3))


def check_budget(site: SiteSettings, spec: Spec, manifest: Manifest) -> None:
    if (budget := site.policy.epsilon) and (epsilons := forecast(site, spec, manifest)) and epsilons[1] > budget:
        raise RefusalError(
            f"Its policy allows ε = {budget:g} on this dataset, over all runs. {epsilons[0]:,.2f} is spent, and "
            f"this run would bring it to {epsilons[1]:,.2f}. Train for fewer rounds, or with more noise."
        )


def forecast(site: SiteSettings, spec: Spec, manifest: Manifest) -> tuple[float, float] | None:
    """The dataset's ε now, and its upper bound after the run. None without record-level differential privacy."""
    if not spec.privacy.noise_multiplier or spec.privacy.level != "record":
        return None
    trains = "train" in _asked_of(site, spec)
    trained = count_patients(one for one in manifest.examples if one.split == "train") if trains else 0
    budget = Budget(site.records_folder, site.policy)
    now = budget.epsilon_with(spec.dataset, [])
    return now, budget.epsilon_with(spec.dataset, privacy_budget.at_most(spec, trained))


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


class Checked(NamedTuple):
    check: str
    ok: bool
    message: str


def check_site(site: SiteFile, spec: Spec | None, progress: Progress) -> Iterator[Checked]:
    """The results of `fedcore site check`. With a `spec`, it also checks what that Experiment would need."""
    site.use_its_models()

    @cache
    def data(name: str) -> Manifest:
        if name not in site.datasets:
            advice = suggestion(name, site.datasets) if site.datasets else ""
            raise InputError(f'The site has no dataset called "{name}". Add it under "datasets". {advice}'.strip())
        return scan(
            site.settings().dataset(name), spec.classes if spec else None, progress, task=spec.task if spec else None
        )

    yield from _check_connection(site)
    if not (names := [spec.dataset] if spec else list(site.datasets)):
        yield Checked("data", False, 'The site has no dataset. Name one under "datasets".')
    for name in names:
        yield (found := _tried("data", partial(_described, name, partial(data, name), site.policy.least_group)))
    usable = without_groups_below(data(spec.dataset), site.policy.least_group) if spec and found.ok else None
    yield _tried("models", partial(_models, site, spec))
    yield Checked("device", True, f"It computes on {find_gpus().in_words()}.")
    yield _tried("disk", partial(_disk, site, spec, usable))
    yield _tried("policy", partial(_policy, site, spec, usable))


def _asked_of(site: SiteSettings, spec: Spec) -> dict[Work, Ask]:
    skipped = ("train", "monitor") if site.name in (spec.evaluation.held_out_sites or []) else ()
    return {work: ask for work, ask in asks_of(spec).items() if work not in skipped}


def _check_installed(work: Work, spec: Spec, loads_weights: bool) -> None:
    if work == "evaluate" and is_plugin(spec.model.name):
        release_of("model", spec.model.name)
    if work == "evaluate" and (network := reference_in(spec.model.name)):
        listed_source(network)
    for name, role in spec.own_parts:
        if work == ("evaluate" if role == "metric" else "train"):
            check_available(name, role)
    if work == "monitor" and spec.monitor:
        attribution_named(spec.monitor.method)
    if work in ("clusters", "concepts") and (concepts := spec.concepts):
        check_digests(concepts.models_used)
        parts = {"segmenter": concepts.segmenter, "filter": concepts.filter, "embedder": concepts.models.embedder}
        for part, name in parts.items():
            if is_plugin(name):
                release_of(part, name)
        if loads_weights:
            digests_of(concepts)
    if work in ("patches", "labels"):
        check_digests([PATCH_MODEL])
        if loads_weights:
            model_folder(PATCH_MODEL)
    if work == "other":
        analyses_of(spec)


def _tried(check: str, work: Callable[[], str]) -> Checked:
    try:
        return Checked(check, True, work())
    except FedcoreError as error:
        return Checked(check, False, str(error))


def _check_connection(site: SiteFile) -> Iterator[Checked]:
    async def hub_version() -> str | None:
        async with connect(login, site.name, retry_forever=False) as link:
            return await SiteSide(link, site.name).hub_version()

    try:
        login = site.login()
    except InputError as error:
        yield Checked("connection", False, "It needs the credentials.")
        yield Checked("credentials", False, str(error))
        return
    proxy = proxy_for(login.url, login.proxy) if login.url.startswith("wss://") else None
    reached = Checked("connection", True, login.url + (f", through {without_password(proxy)}" if proxy else ""))
    try:
        version = run_sync(hub_version())
    except CredentialsError as error:
        yield from (reached, Checked("credentials", False, str(error)))
    except FedcoreError as error:
        yield from (Checked("connection", False, str(error)), Checked("credentials", False, "They need a connection."))
    else:
        if reason := incompatibility("hub", version):
            reached = Checked("connection", False, reason if version else f"{reason} {NEVER_STARTED}")
        is_open = site.credentials.stat().st_mode & 0o007
        advice = f" Other users can read them: chmod 600 {site.credentials}" if is_open else ""
        yield from (reached, Checked("credentials", True, f"The hub knows this site as {site.name}.{advice}"))


def _described(name: str, data: Callable[[], Manifest], least_group: int) -> str:
    try:
        manifest = without_groups_below(data(), least_group)
    except FedcoreError as error:
        raise InputError(f"{name}: {error}") from None
    if not manifest.examples:
        few = f"no class has the policy's leastGroup, {least_group} patients, in any split"
        raise InputError(f"{name}: {few}. Add examples.")
    skipped = f' {len(manifest.skipped):,} are skipped: see "fedcore data check".' if manifest.skipped else ""
    counted = f"{len(manifest.examples):,} examples of {len(manifest.classes())} classes"
    return " ".join([f"{name}: {counted}.{skipped}", *manifest.warnings])


def _models(site: SiteFile, spec: Spec | None) -> str:
    if site.models and not site.models.is_dir():
        raise InputError(f'{site.models} is not a folder. Fill it with "fedcore models fetch", or correct "models".')
    files = check_digests()
    for _, error in objections(site.settings(), spec) if spec else ():
        if not isinstance(error, RefusalError):
            raise error
    if not site.models:
        return "They are downloaded when a run needs them." if spec is None else "All that the run needs are here."
    return f"{files} files match their digests." if files else f"{site.models} has no {SUMS} to check them by."


def _disk(site: SiteFile, spec: Spec | None, manifest: Manifest | None) -> str:
    settings = site.settings()
    for folder in (settings.state, settings.cache):
        try:  # without making the folder, which might then not belong to the worker's user
            tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
        except OSError as error:
            advice = "Give it to this user, or name another."
            raise InputError(f"Cannot write in {folder}: {error.strerror}. {advice}") from None
    if spec and manifest:
        check_disk(settings, spec, manifest)
    if (free := min(map(free_bytes, (settings.state, settings.cache)))) < LOW_DISK_BYTES and not spec:
        raise FedcoreError(f'Only {free / 10**6:,.0f} MB are free. Free some space, or move "state" to a larger disk.')
    return f"{free / 10**9:,.1f} GB are free."


def _policy(site: SiteFile, spec: Spec | None, manifest: Manifest | None) -> str:
    policy = site.policy
    if unknown := [name for name in policy.datasets or () if name not in site.datasets]:
        raise InputError(f'policy.datasets names "{unknown[0]}", which the site does not have. Correct it.')
    if spec and not policy.allows_dataset(spec.dataset):
        raise RefusalError(f'policy.datasets does not allow "{spec.dataset}". Add it.')
    for _, error in objections(site.settings(), spec) if spec else ():
        if isinstance(error, RefusalError):
            raise error
    if spec and manifest:
        check_budget(site.settings(), spec, manifest)
    lines = ["Each run waits for approval." if policy.approval else "Runs need no approval."]
    if policy.consent:
        lines.append(f"It consents in advance to: {', '.join(policy.consent)}.")
    lines.append("Thumbnails may leave." if policy.thumbnails else "No picture leaves.")
    if policy.secure_aggregation:
        lines.append("Secure aggregation is required.")
    if policy.epsilon:
        spent = Budget(site.state, policy).epsilons()
        lines += [f"{name} has spent ε = {spent.get(name, 0):,.2f} of {policy.epsilon:g}." for name in site.datasets]
    return " ".join(lines)
