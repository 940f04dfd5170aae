"""What an Experiment's file asks for: one run, or those of a sweep, each with the files that go with it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fedcore.hub.client import HubClient
from fedcore.local.code_files import with_code_pinned
from fedcore.local.continuing import going_on_from
from fedcore.local.uploads import files_of
from fedcore.models.classifier import Upload
from fedcore.spec.experiment import Experiment, check_can_pool
from fedcore.spec.sweep import Settings, Variant, as_sweep


class Planned(NamedTuple):
    experiment: Experiment
    upload: Upload | None
    values: Settings  # its value from each of a sweep's lists. A single run has none.

    def folder_in(self, out: Path) -> Path:
        return out / self.experiment.metadata.name if self.values else out


def planned(
    variants: list[Variant], beside: Path, earlier: Path | None, say: Callable[[str], object]
) -> Iterator[Planned]:
    """Yields each run. `beside` holds the files that the Experiment names, and `earlier` is a run to go on from."""
    for experiment, values in variants:
        experiment = with_code_pinned(experiment, beside)
        if earlier:
            yield Planned(*going_on_from(earlier, experiment, beside, say), values)
        else:  # without --from, the experiment.yaml of a continued run trains all of its rounds afresh
            whole = experiment.model_copy(update={"spec": experiment.spec.model_copy(update={"goes_on_from": None})})
            yield Planned(whole, files_of(whole, beside, say), values)


async def submit_all(client: HubClient, runs: list[Planned]) -> dict[str, bool]:
    """Submits the runs as one sweep. Returns, by each run's name, whether it is new to the hub."""
    for one in runs:
        check_can_pool(one.experiment.spec.evaluation, pool=None)
    together = zip(as_sweep([one.experiment for one in runs]), runs, strict=True)
    return {experiment.metadata.name: await client.submit(experiment, one.upload) for experiment, one in together}
