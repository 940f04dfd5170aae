"""The monitor at the hub: after each round, sites explain the global model and send sums of its deletion scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field

from fedcore.analyses.attribution.base import checked_layer, saliency_maps
from fedcore.analyses.attribution.faithfulness import RoundFaithfulness, divergence
from fedcore.analyses.attribution.tasks import Probe, ShowProbe, Strip
from fedcore.bus.codec import unpack
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.protocol.federation import Federation, WaitFor
from fedcore.spec.experiment import MonitorSpec

MAX_SITES_SHOWN, MAX_ROUNDS_SHOWN = 8, 7


class MonitorState(Value):
    """The monitor's state between rounds, which is checkpointed with the training."""

    next_round: int = 1
    readings: list[RoundFaithfulness] = Field(default_factory=list)
    maps_at: dict[str, str] = Field(default_factory=dict)  # by site: the step in which it staged its maps

    @property
    def of_latest_round(self) -> RoundFaithfulness | None:
        return next((reading for reading in self.readings[-1:] if reading.round == self.next_round - 1), None)


def resumed(packed: bytes | None, rounds: int) -> MonitorState:
    """The state of a run that continues an earlier one after so many rounds. The sites no longer have its maps."""
    return MonitorState(next_round=rounds + 1, readings=unpack(MonitorState, packed).readings if packed else [])


class MonitorResult(Value):
    layer: str  # empty for a method that needs none
    readings: list[RoundFaithfulness]
    strips: dict[str, list[Strip]]


@dataclass(frozen=True)
class Monitor:
    """Has the sites explain each round's model, and turns their faithfulness into warnings and weights."""

    spec: MonitorSpec
    layer: str

    @classmethod
    async def prepared(cls, fed: Federation, model: Classifier, spec: MonitorSpec) -> Self:
        """Checks the method and its layer, so that a mistake in either stops the run before it trains."""
        return cls(spec, await fed.compute_with_torch("monitor-layer", str, _checked_layer, model, spec))

    async def observe(
        self, fed: Federation, model: Classifier, state: MonitorState, accuracy: float | None, wait_for: WaitFor
    ) -> MonitorState:
        number, readings, maps_at = state.next_round, state.readings, state.maps_at
        if fed.sites:
            total, by_site = await fed.recalling(maps_at).itemise("probe", self._probe(model, number), wait_for)
            if total.images:
                readings = [*readings, RoundFaithfulness.of(number, accuracy, total, by_site)]
                maps_at = maps_at | await fed.staged_in("probe")
        return MonitorState(next_round=number + 1, readings=readings, maps_at=maps_at)

    async def observe_again(self, fed: Federation, model: Classifier, state: MonitorState, number: int) -> MonitorState:
        """Probes a model outside the training loop, so that the sites have its maps. An existing reading is kept."""
        seen = await self.observe(fed, model, MonitorState(next_round=number, maps_at=state.maps_at), None, "quorum")
        readings = {reading.round: reading for reading in (*seen.readings, *state.readings)}
        return MonitorState(readings=[readings[at] for at in sorted(readings)], maps_at=seen.maps_at)

    async def measure(self, fed: Federation, model: Classifier) -> RoundFaithfulness | None:
        """Scores another model, such as a baseline, on the same images. Its maps are not kept."""
        if not fed.sites:
            return None
        return RoundFaithfulness.of(0, None, *await fed.itemise("probe", self._probe(model, None)))

    def bonus(self, state: MonitorState) -> float:
        """The bonus that is added to the validation metric when the best round is chosen."""
        return self.spec.checkpoint_weight * state.readings[-1].faithfulness.mean if state.readings else 0

    def preferences(self, state: MonitorState) -> dict[str, float]:
        """The log of each site's weight when the next round samples its sites."""
        if not (self.spec.site_weight and state.readings):
            return {}
        latest = {site: own.faithfulness for reading in state.readings for site, own in (reading.sites or {}).items()}
        mean = state.readings[-1].faithfulness.mean  # a site that has not been probed counts as average
        return {site: self.spec.site_weight * (faithfulness - mean) for site, faithfulness in latest.items()}

    def status(self, state: MonitorState) -> list[str]:
        """Sentences for the status line. A warning appears only in the round in which it first applies."""
        if not (latest := state.of_latest_round):
            return []
        warning = divergence(state.readings)
        line = f"Faithfulness {latest.faithfulness.mean:+.3f}."
        return [line, f"Warning: {warning.message}"] if warning and not divergence(state.readings[:-1]) else [line]

    def scalars(self, state: MonitorState) -> dict[str, float]:
        latest = state.of_latest_round
        return monitor_by_tag(latest.area.mean, latest.faithfulness.mean) if latest else {}

    async def conclude(self, fed: Federation, card: ModelConfig, state: MonitorState, best_round: int) -> MonitorResult:
        """Collects the heatmaps of the best round and of a few evenly spaced ones, from the sites that allow it."""
        numbers, strips = [reading.round for reading in state.readings], {}
        if numbers and state.maps_at:
            fed.announce("Collecting heatmaps")
            indices = np.linspace(0, len(numbers) - 1, MAX_ROUNDS_SHOWN).round().astype(int)
            rounds = sorted({best_round, *(numbers[index] for index in indices)})
            showing = fed.among(sorted(state.maps_at)[:MAX_SITES_SHOWN]).recalling(state.maps_at)
            task = ShowProbe(card=card, images=self.spec.probe_images, rounds=rounds)
            strips = {site: sent.strips for site, sent in (await showing.collect("heatmaps", task, "deadline")).items()}
        return MonitorResult(layer=self.layer, readings=state.readings, strips=strips)

    def _probe(self, model: Classifier, number: int | None) -> Probe:
        images, steps = self.spec.probe_images, self.spec.deletion_steps
        return Probe(model=model, layer=self.layer, images=images, steps=steps, round=number, method=self.spec.method)


def monitor_by_tag(deletion_auc: float, faithfulness: float, suffix: str = "") -> dict[str, float]:
    """A round's metrics under their TensorBoard tags."""
    return {f"monitor/deletionAuc{suffix}": deletion_auc, f"monitor/faithfulness{suffix}": faithfulness}


def _checked_layer(model: Classifier, spec: MonitorSpec) -> str:
    from fedcore.models.networks import network_of

    layer = checked_layer(network := network_of(model), spec)
    saliency_maps(network, model.card.blank(1), spec)  # what cannot work fails before training
    return layer
