"""Can this site see a run through? The worker asks that before it answers the census, and so does `site check`."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from fedcore import guarding
from fedcore.data.manifest import Manifest
from fedcore.errors import FedcoreError, InputError
from fedcore.federation.allowances import Allowances
from fedcore.federation.host import SiteSettings
from fedcore.federation.policy import RefusalError, Work
from fedcore.federation.undertaking import Ask, asks_of
from fedcore.models.catalogue import digests_of
from fedcore.models.plugins import is_plugin, release_of
from fedcore.models.stockpile import check_digests
from fedcore.plugged.workflow import analyses_of
from fedcore.spec.experiment import Spec

TRIFLE = 64 * 2**20  # bytes. A run that needs fewer is left to find a full disk for itself, and to wait for space.
A_SEGMENTED_IMAGE = 2**17  # bytes of masks and vectors


def vet(site: SiteSettings, spec: Spec, manifest: Manifest) -> dict[str, str]:
    """The kinds of work that it will not do, and why. Raises if the run cannot do with less than all of it."""
    check_disk(site, spec, manifest)
    check_budget(site, spec, manifest)
    declined = dict(objections(site, spec))
    if declined and spec.participation.quorum is None:
        kind = InputError if all(isinstance(error, InputError) for error in declined.values()) else FedcoreError
        raise kind(" ".join(dict.fromkeys(map(str, declined.values()))))
    return {work: str(error)[:1000] for work, error in declined.items()}


def objections(site: SiteSettings, spec: Spec) -> Iterator[tuple[Work, FedcoreError]]:
    for work, ask in _asked_of(site, spec).items():
        try:
            is_noised = bool(ask.noise) and spec.privacy.level == "record"
            site.policy.check_work(work, ask.models, bool(spec.privacy.secure_aggregation), is_noised)
            _check_installed(work, spec)
        except FedcoreError as error:
            yield work, error


def check_disk(site: SiteSettings, spec: Spec, manifest: Manifest) -> None:
    an_example = 4 * spec.model.max_tokens if manifest.has_texts else 3 * spec.model.image_size**2
    used = [example for example in manifest.examples if spec.train or example.split != "train"]
    most = spec.concepts.images_per_class * len({example.label for example in used}) if spec.concepts else 0
    segmented = min(len(manifest.examples), most)
    for folder, needed in [(site.state, len(used) * an_example), (site.cache, segmented * A_SEGMENTED_IMAGE)]:
        if needed > max(free := free_bytes(folder), TRIFLE):
            raise FedcoreError(
                f"Its disk has {free / 10**9:.1f} GB free, and the run needs about {needed / 10**9:.1f}. "
                "Free some space, or lower spec.model.imageSize."
            )


def check_budget(site: SiteSettings, spec: Spec, manifest: Manifest) -> None:
    if (budget := site.policy.epsilon) and (epsilons := forecast(site, spec, manifest)) and epsilons[1] > budget:
        raise RefusalError(
            f"Its policy allows ε = {budget:g} on this dataset, over all runs. {epsilons[0]:,.2f} is spent, and "
            f"this run would bring it to {epsilons[1]:,.2f}. Train for fewer rounds, or with more noise."
        )


def forecast(site: SiteSettings, spec: Spec, manifest: Manifest) -> tuple[float, float] | None:
    """The dataset's ε now, and at most after the run. None if the run hides no single record."""
    if not spec.privacy.noise_multiplier or spec.privacy.level != "record":
        return None
    trained = sum(example.split == "train" for example in manifest.examples) * ("train" in _asked_of(site, spec))
    ledger = Allowances(site.records_folder, site.policy)
    return ledger.epsilon_with(spec.dataset, []), ledger.epsilon_with(spec.dataset, guarding.at_most(spec, trained))


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


def _asked_of(site: SiteSettings, spec: Spec) -> dict[Work, Ask]:
    spared = ("train", "monitor") if site.name in (spec.evaluation.held_out_sites or []) else ()
    return {work: ask for work, ask in asks_of(spec).items() if work not in spared}


def _check_installed(work: Work, spec: Spec) -> None:
    if work == "evaluate" and is_plugin(spec.model.name):
        release_of("model", spec.model.name)
    if work in ("clusters", "concepts") and spec.concepts:
        check_digests(spec.concepts.models_used)
        digests_of(spec.concepts)
    if work == "other":
        analyses_of(spec)
