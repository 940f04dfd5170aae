"""A finished run's results, from the broker into a run folder. `fedcore run` and `fedcore pull` both end here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcore.bus.blobs import DamagedError
from fedcore.bus.codec import decode
from fedcore.errors import FedcoreError, InputError
from fedcore.hub.control import Control, Standing
from fedcore.local.locking import held
from fedcore.local.workspace import ELSEWHERE, Workspace
from fedcore.results import Results


async def results_of(control: Control, standing: Standing) -> Results:
    request, parcel = standing.requested.request, standing.status.results
    if parcel is None:
        advice = "" if standing.has_ended else f' "fedcore watch {request.name}" waits for them.'
        raise FedcoreError(f'The run "{request.name}" has no results: it is {standing.state}.{advice}')
    try:
        stored = await control.hub.kept(request.id).get(parcel)
    except DamagedError as error:
        raise store_has_lost(request.name, error) from None
    return await _with_releases(decode(Results, stored), control, request.id)


def store_has_lost(name: str, error: DamagedError) -> DamagedError:
    return DamagedError(f'The hub\'s store has lost part of the run "{name}". {error} Restore the hub from a backup.')


async def _with_releases(results: Results, control: Control, run: str) -> Results:
    """The names and pictures that the sites' people have sent since the run ended."""
    if not (findings := results.findings):
        return results
    concepts = {concept.id: concept for concept in findings.concepts}
    for site in results.census.keeping_results:
        async for released in control.hub.released(site, run):
            for concept in (concepts[name] for name in concepts.keys() & {*released.names, *dict(released.pictures)}):
                named = concept.named_at | {site: released.names.get(concept.id, concept.named_at.get(site, ""))}
                pictures = [(site, jpeg) for name, jpeg in released.pictures if name == concept.id]
                changes = {
                    "named_at": {by: name for by, name in named.items() if name},
                    "gallery": list(dict.fromkeys([*concept.gallery, *pictures])),
                }
                concepts[concept.id] = concept.model_copy(update=changes)
    return results.model_copy(update={"findings": findings.model_copy(update={"concepts": list(concepts.values())})})


@contextmanager
def claimed(run: str, results: Results, out: Path) -> Iterator[None]:
    workspace = Workspace(out)
    workspace.identity()
    with held(out):
        if (identity := workspace.identity() or workspace.claim(results.experiment, {}, run)).id != run:
            raise InputError(f"{out} holds a different run. {ELSEWHERE}")
        workspace.record(identity)
        yield
