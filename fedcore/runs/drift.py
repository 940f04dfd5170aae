"""Uses a finished run's drift reference to test new data for drift, and to flag out-of-distribution inputs."""

from collections.abc import Callable
from pathlib import Path

from fedcore.analyses.drift.reference import FILE, MIN_EXAMPLES, Drift, Reference
from fedcore.analyses.drift.tasks import drift_of
from fedcore.core.errors import InputError
from fedcore.data.dataset import temporary_dataset
from fedcore.data.manifest import Manifest, Progress
from fedcore.models.inputs import Input
from fedcore.runs.evaluating import check_reads
from fedcore.runs.folder import checked_at_site, is_site_copy, read_model, read_site_copy, read_summary
from fedcore.runs.integrity import Digests
from fedcore.runs.recording import is_recording

TO_MAKE_ONE = 'set "driftReference: true" in spec.evaluation, and go on from the run with --from'


def read_reference(folder: Path) -> Reference | None:
    if is_recording(folder):
        return None
    if is_site_copy(folder):
        home = read_site_copy(folder)
        return Reference.load(checked_at_site(folder, home, folder / FILE)) if FILE in home.digests else None
    summary = read_summary(folder, so_far=True)
    return Reference.load(Digests(folder, summary).check(folder / FILE)) if FILE in summary.get("digests", ()) else None


def required_reference(folder: Path) -> Reference:
    if reference := read_reference(folder):
        return reference
    is_run = not (is_recording(folder) or is_site_copy(folder))
    why = (read_summary(folder, so_far=True).get("driftReference") or {}).get("whyNone") if is_run else None
    advice = why or (f"To make one, {TO_MAKE_ONE}." if is_run else "")
    raise InputError(
        f"{folder} has no drift reference, and so no record of what its data looked like. {advice}".strip()
    )


def drift_in(folder: Path, reference: Reference, manifest: Manifest, progress: Progress) -> Drift:
    model = read_model(folder)
    check_reads(model.card, manifest)
    with temporary_dataset(manifest) as data:
        return drift_of(model, reference, data, progress, MIN_EXAMPLES)


def screen_of(folder: Path) -> Callable[[Input], bool | None]:
    """A function that tells whether an input is unlike the run's data. It gives None if the run has no reference."""
    if (reference := read_reference(folder)) is None:
        return lambda given: None
    from fedcore.analyses.drift.descriptors import Describer

    model = read_model(folder)  # never a personalised one, since the reference was made with the shared model
    describe = Describer(model)

    def is_unfamiliar(given: Input) -> bool:
        prepared = model.card.preparation(given.content)  # type: ignore[arg-type]
        descriptor = describe(prepared, given.content if isinstance(given.content, str) else None)
        return bool(reference.are_unfamiliar(descriptor[None])[0])

    return is_unfamiliar
