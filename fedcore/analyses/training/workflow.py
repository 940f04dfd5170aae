"""The hub's training loop: rounds of training, each followed by validation.

The best round by `train.selectBy` gives the run's model. A `Strategy` aggregates each round, and an `Observer` lets
another analysis inspect the model after it.
"""

import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic

import numpy as np

from fedcore.analyses.census.workflow import Census, add_new_sites
from fedcore.analyses.edits import Cues
from fedcore.analyses.evaluation.by_site import validation_by_site
from fedcore.analyses.evaluation.small_classes import NO_SMALL_CLASSES, Inclusion
from fedcore.analyses.evaluation.validation import Validation
from fedcore.analyses.training.checkpoint import Checkpoint, Handover, Seen, Snapshot
from fedcore.analyses.training.contributions import ContributionTracker, SaveContribution
from fedcore.analyses.training.history import History, RoundRecord, by_tag, next_settings
from fedcore.analyses.training.resumption import Resumable, Resumption
from fedcore.analyses.training.strategies.base import FIT, Round, Step, StrategyState, strategy_of
from fedcore.analyses.training.tasks import SendPersonal, Train
from fedcore.analyses.training.trainable import Trainable
from fedcore.bus.blobs import BlobRef
from fedcore.bus.events import RoundClosed
from fedcore.core.values import IfSet, Nothing, Value
from fedcore.models.classifier import Classifier, Weights
from fedcore.models.contributions import Contributions, RunContributions
from fedcore.models.predicting import problem_of
from fedcore.problems.tallies import ValidationMetrics
from fedcore.protocol.federation import Federation, WaitFor
from fedcore.protocol.tasks import Noise
from fedcore.report.figures import FIGURES, validation_figures
from fedcore.spec.train import TrainSpec


@dataclass(frozen=True)
class Observer(Generic[Seen]):
    """Another analysis's hook on each round. Its state, `Seen`, is committed with the round's checkpoint."""

    start: Seen
    # It is given the sites that validated, the model, its state, their accuracy, and how long to wait for them.
    observe: Callable[[Federation, Classifier, Seen, float | None, WaitFor], Awaitable[Seen]]
    selection_bonus: Callable[[Seen], float] = lambda seen: 0  # added to the round's metric in choosing the best
    preferences: Callable[[Seen], dict[str, float]] = lambda seen: {}  # by site: log-odds of being sampled
    status_line: Callable[[Seen], list[str]] = lambda seen: []  # sentences on the latest round
    scalars: Callable[[Seen], dict[str, float]] = lambda seen: {}  # the latest round's values, by TensorBoard tag
    # Its state in a run that goes on from another, given that run's packed state if it had one, and its rounds.
    resumed: Callable[[bytes | None, int], Seen] | None = None


async def _observe_nothing(*_: object) -> Nothing:
    return Nothing()


NO_OBSERVER = Observer(Nothing(), _observe_nothing)


class Outcome(Value):
    history: History
    best_round: int
    final: Weights  # the last round's
    personal: dict[str, Weights]  # each site's own layers in the best round
    left_out: str | None = None  # why validation lacked some examples, if it did
    adjusted_logits: Annotated[bool, IfSet] = False
    resumable: Annotated[Resumable | None, IfSet] = None


@dataclass(frozen=True)
class Trained(Generic[Seen]):
    census: Census  # with the sites that joined on the way
    best: Classifier
    personal_at: dict[str, str]  # in the best round
    outcome: Outcome
    seen: Seen
    contributions: RunContributions | None
    kept: dict[int, BlobRef]  # the Classifier of every `keep_every`th round


@dataclass(frozen=True)
class Training(Generic[Seen]):
    """One federated training of a model, from its initial weights to its best round."""

    start: Classifier
    spec: TrainSpec
    parts: Trainable
    observer: Observer[Seen]
    tracker: ContributionTracker | None = None
    stage: str = "Training"
    is_baseline: bool = False  # or any other model than the run's own
    keep_every: int | None = None
    noise: Noise | None = None
    start_competes: bool = False  # were the starting weights trained for these classes, so that they may be the best?
    cues: Cues | None = None  # that a repair gives the images at random
    inclusion: Inclusion = NO_SMALL_CLASSES  # of small classes in validation. `run` decides it.
    earlier: Resumption | None = None  # of the run that this one goes on from, whose best model is the `start`

    async def run(self, fed: Federation, census: Census) -> Trained[Seen]:
        validators = fed.among(census.sites_with_any("val")).panel()
        validation = self._validation(self.start.weights)
        inclusion = await validation.inclusion(validators, census, "asynchrony" in self.spec.needs)
        return await replace(self, inclusion=inclusion)._train(fed, census, validators)

    def handover(self, fed: Federation) -> Handover:
        is_staged = {
            "personal_at": self.parts.personal,
            "dropped_at": self.spec.compression == "int8",
            "strategy_at": "site state" in self.spec.needs,
            "accounts_at": self._sites_track_contributions(fed),
        }
        return Handover(fed, self.tracker, [kind for kind, holds in is_staged.items() if holds])

    async def _first(self, fed: Federation, census: Census, validators: Federation) -> Checkpoint[Seen]:
        kind: Any = Checkpoint[type(self.observer.start)]  # type: ignore[misc]
        if earlier := self.earlier:
            latest, best = await self.handover(fed).resume(earlier, self.start.weights)
            history, memory, resumed = earlier.history, earlier.state.memory, self.observer.resumed
            seen = resumed(earlier.state.seen, len(history.rounds)) if resumed else self.observer.start
            for number, record in enumerate(history.rounds[:-1], 1):
                await self._publish(fed, number, record, record.scalars())
            return kind(census=census, history=history, latest=latest, best=best, memory=memory, seen=seen)
        start = Snapshot(weights=self.start.weights)
        of_start, _ = await self._validate(validators.within("start"), start) if self.start_competes else (None, [])
        select_by = self.spec.select_by or problem_of(self.start.card).selects_by[0]
        history = History(rounds=[], select_by=select_by, start=of_start, keeps_last=bool(self.cues))
        return kind(
            census=census, history=history, latest=start, best=start, memory=StrategyState(), seen=self.observer.start
        )

    async def _train(self, fed: Federation, census: Census, validators: Federation) -> Trained[Seen]:
        first = await self._first(fed, census, validators)
        done = first.history.earlier_rounds
        end = await fed.loop("train", first, self._round, lambda state: state.history.is_complete(self.spec), done)
        fed.hold_to(end.census.data_seals)
        await fed.withdraw(end.memory.pending)
        await self._report_progress(fed, end)
        best_round, best = await self._choose_best(fed, end)
        personal = await self._personal_layers(fed, best)
        is_last_best = best_round == len(end.history.rounds)
        outcome = Outcome(
            history=end.history,
            best_round=best_round,
            final=end.latest.weights,
            personal=personal,
            left_out=self.inclusion.left_out,
            adjusted_logits=bool(self.spec.logit_adjustment),
            resumable=None if self.is_baseline else await self.handover(fed).keep(end, best, is_last_best),
        )
        tracked = None
        if self.tracker and fed.protection.masks_updates:
            tracked = await self._save_site_contributions(fed, best)
        elif self.tracker:
            tracked = await self.tracker.load(
                fed.artifacts, self._first_weights, best.books, best_round, end.latest.books
            )
        model, kept = self.start.with_weights(best.weights), {int(number): at for number, at in end.kept.items()}
        return Trained(end.census, model, best.personal_at, outcome, end.seen, tracked, kept)

    @property
    def _first_weights(self) -> Weights:
        """Those before round 1. If that was an earlier run's, they are known only by its provenance."""
        whole_run = self.earlier.whole_run if self.earlier else None
        return whole_run.layout.weights(whole_run.weights) if whole_run else self.start.weights

    async def _round(self, fed: Federation, state: Checkpoint[Seen]) -> Checkpoint[Seen]:
        fed.hold_to(state.census.data_seals)  # a replay jumps over the step that welcomed a late site
        spec, observer, earlier = self.spec, self.observer, state.history.rounds
        number = len(earlier) + 1
        fed.announce(self.stage, len(earlier), spec.rounds, f"Round {number}")
        await self._report_progress(fed, state)
        await fed.artifacts.drop(state.spent)
        settings = next_settings(spec, [record.val.loss if record.val else None for record in earlier])
        divisors = state.latest.divisors if self._sites_track_contributions(fed) else None
        task = Train(
            model=self._for_sites(state.latest.weights),
            spec=spec,
            settings=settings,
            parts=self.parts,
            noise=self.noise,
            divisors=divisors,
            cues=self.cues,
        )
        trainers = fed.among(state.census.sites_with("train")).recalling(state.latest.staged_at, state.best.staged_at)
        strategy, preferences = strategy_of(spec), observer.preferences(state.seen)
        step = await strategy.step(trainers, Round(task, state.memory, preferences, bool(self.tracker)))
        attendance = await fed.participation(FIT)
        latest = await self._snapshot(fed, state.latest, step, number)

        validators = fed.among(state.census.sites_with_any("val"))
        wait_for: WaitFor = "quorum"
        if "asynchrony" in strategy.needs:  # the sites that counted are idle, and the others would delay the round
            validators, wait_for = fed.among(set(validators.sites) & set(attendance.counted)), "those present"
        validators = validators.panel()
        has_curves = len(validators.sites) > 1 and not (self.is_baseline or fed.protection.is_strict)
        val, counted = await self._validate(validators, latest, wait_for, number if has_curves else None)
        shown = set(counted) - set(self.inclusion.hidden) if has_curves else set()
        model, by_site = self._for_sites(latest.weights), None
        if shown:
            own = fed.among(shown).recalling(latest.personal_at)
            by_site = await validation_by_site(own, number, model, self.parts.has_fixed_features, wait_for)
        observed = validators.among(set(validators.sites) & set(state.census.sites_with("val")))
        seen = await observer.observe(observed, model, state.seen, val.accuracy if val else None, wait_for)

        record = RoundRecord(
            attendance=attendance,
            settings=settings,
            train_loss=None if self.noise else step.loss,
            val=val,
            validators=zlib.crc32(repr(counted).encode()) if val else 0,
            merit=observer.selection_bonus(seen),
            val_by_site=by_site,
        )
        history = state.history.model_copy(update={"rounds": [*earlier, record]})
        best = {number: latest, 0: Snapshot(weights=self.start.weights)}.get(history.best_round, state.best)
        census = state.census if self.is_baseline else await add_new_sites(fed, state.census, with_refused=False)
        spent = sorted(state.latest.books.scopes_with(state.best.books) - latest.books.scopes_with(best.books))
        kept = state.kept
        if self.keep_every and number % self.keep_every == 0:
            exact = self.start.with_weights(latest.weights)
            kept = kept | {str(number): await fed.artifacts.put(f"model-{number}", exact)}
        return type(state)(
            census=census,
            history=history,
            latest=latest,
            best=best,
            memory=step.state,
            seen=seen,
            spent=spent,
            kept=kept,
        )

    async def _snapshot(self, fed: Federation, before: Snapshot, step: Step, number: int) -> Snapshot:
        changes: dict[str, Any] = {"weights": step.weights}
        for kind in self.handover(fed).kinds:
            changes[kind] = (getattr(before, kind) or {}) | await fed.staged_in(FIT)
        if self._sites_track_contributions(fed):
            changes["divisors"] = [*before.divisors, step.divisor]
        elif self.tracker and not fed.protection.masks_updates:
            changes["books"] = await self.tracker.add_round(fed.artifacts, before.books, number, step)
        return before.model_copy(update=changes)

    def _sites_track_contributions(self, fed: Federation) -> bool:
        """A site can compute its contribution to a plain mean, but not to the step of a server optimiser."""
        return bool(self.tracker) and fed.protection.masks_updates and "server optimiser" not in self.spec.needs

    async def _save_site_contributions(self, fed: Federation, best: Snapshot) -> RunContributions:
        layout, contributors = self.parts.layout(best.weights), fed.among(best.accounts_at).recalling(best.accounts_at)
        first, none = layout.vector(self._first_weights), np.empty((0, layout.size), np.float32)
        change, sites = layout.vector(best.weights) - first, contributors.sites
        save = SaveContribution(layout=layout, divisors=best.divisors, change=change, sites=len(sites))
        if sites:
            await contributors.collect("accounts", save, "deadline")
        return RunContributions(Contributions(layout=layout, weights=first, sites=[], by_site=none), [], sites or None)

    async def _choose_best(self, fed: Federation, end: Checkpoint[Seen]) -> tuple[int, Snapshot]:
        history, rounds, best_round = end.history, end.history.rounds, end.history.best_round
        is_open = len(rounds) > max(best_round, history.earlier_rounds)
        if is_open and len({record.validators for record in rounds}) > 1:
            # The rounds were validated at different sites, so the best may only have met the easiest ones.
            fed.announce("Choosing the best round")
            validators = fed.among(end.census.sites_with_any("val")).panel()
            of_best, _ = await self._validate(validators.within("best"), end.best)
            of_last, _ = await self._validate(validators.within("last"), end.latest)
            bonuses = (rounds[-1].merit, rounds[best_round - 1].merit) if best_round else (0, 0)
            if history.rank(of_last, bonuses[0]) >= history.rank(of_best, bonuses[1]):
                return len(rounds), end.latest
        return best_round, end.best

    async def _validate(
        self, fed: Federation, snapshot: Snapshot, wait_for: WaitFor = "quorum", noted_round: int | None = None
    ) -> tuple[ValidationMetrics | None, list[str]]:
        validation = self._validation(snapshot.weights)._replace(noted_round=noted_round)
        return await validation.run(fed.recalling(snapshot.personal_at), self.inclusion, wait_for)

    def _validation(self, weights: Weights) -> Validation:
        model = self._for_sites(weights)
        return Validation(model, self.parts.has_fixed_features, has_auroc=self.spec.select_by == "auroc")

    def _for_sites(self, weights: Weights) -> Classifier:
        """With compression the sites get rounded parameters, and the hub adds their updates to its exact ones."""
        model = self.start.with_weights(weights)
        return model.sent_in_float16(self.parts.parameters) if self.spec.compression else model

    async def _personal_layers(self, fed: Federation, snapshot: Snapshot) -> dict[str, Weights]:
        if not snapshot.personal_at:
            return {}
        task = SendPersonal(shared={name: snapshot.weights[name] for name in self.parts.personal})
        sent = await fed.among(snapshot.personal_at).recalling(snapshot.personal_at).collect("personal", task)
        return {site: personal.weights for site, personal in sent.items()}

    async def _publish(self, fed: Federation, number: int, record: RoundRecord, scalars: dict[str, float]) -> None:
        by_site = {site: by_tag("val", own) for site, own in (record.val_by_site or {}).items()}
        took_part = record.attendance.model_dump(include={"counted", "missing", "rejected"})
        closed = RoundClosed(round=number, task=self.start.card.task, scalars=scalars, by_site=by_site, **took_part)
        await fed.publish(f"round.{number}", closed)

    async def _report_progress(self, fed: Federation, state: Checkpoint[Seen]) -> None:
        if (rounds := state.history.rounds) and not self.is_baseline:
            fed.plot(len(rounds), scalars := rounds[-1].scalars() | self.observer.scalars(state.seen))
            await self._publish(fed, len(rounds), rounds[-1], scalars)
        if rounds and (val := rounds[-1].val):
            written = {"task": self.start.card.task, **val.as_written()}
            figures = ", ".join(
                f"{one.name} {one.of(written)}" for one in validation_figures(written) or [FIGURES["loss"]]
            )
            metrics = f"Round {len(rounds)}: validation {figures}."
            fed.set_status_line(" ".join([metrics, *self.observer.status_line(state.seen)]))
