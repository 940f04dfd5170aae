"""Rounds of training, each followed by validation. The best round by macro-F1 gives the run's model."""

import math
import zlib

from fedcore.bus.journal import Attendance
from fedcore.bus.values import Value
from fedcore.census.workflow import Census, welcome
from fedcore.data.manifest import Split
from fedcore.errors import InputError
from fedcore.federation.buffering import Pending
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Classifier, Weights, weights_digest
from fedcore.models.outputs import output_name
from fedcore.spec.experiment import TrainSpec
from fedcore.training import fedbuff
from fedcore.training.fedavg import Update, averaged
from fedcore.training.metrics import Metrics
from fedcore.training.tasks import CountAnswers, Evaluate, Train

LEAST_AGREEMENT = 0.1  # of a class's images whose top output is the class's own; chance is 0.001 on ImageNet
FEWEST_TO_JUDGE = 5


class RoundRecord(Value):
    attendance: Attendance
    train_loss: float
    val: Metrics | None
    validators: int  # a checksum of the sites that counted in `val`


class History(Value):
    rounds: list[RoundRecord]

    @property
    def best_round(self) -> int:
        """From 1. Ties go to the lower loss, and with no validation images the last round is taken."""
        return max((_rank(record.val), number) for number, record in enumerate(self.rounds, 1))[1]


class Checkpoint(Value):
    census: Census
    history: History
    latest: Weights
    best: Weights
    pending: Pending = Pending()


class Trained(Value):
    census: Census  # with the sites that joined on the way
    history: History
    best_round: int
    best: Classifier
    last_digest: str


async def train(fed: Federation, census: Census, start: Classifier, spec: TrainSpec) -> Trained:
    async def one_round(fed: Federation, state: Checkpoint) -> Checkpoint:
        done = len(state.history.rounds)
        fed.announce("Training", done, spec.rounds, f"Round {done + 1}")
        fit = _buffered_round if spec.strategy == "fedbuff" else _averaged_round
        latest, record, pending = await fit(fed, state, Train(model=start.with_weights(state.latest), spec=spec))
        history = History(rounds=[*state.history.rounds, record])
        best = latest if history.best_round == done + 1 else state.best
        census = await welcome(fed, state.census, with_refused=False)
        return Checkpoint(census=census, history=history, latest=latest, best=best, pending=pending)

    first = Checkpoint(census=census, history=History(rounds=[]), latest=start.weights, best=start.weights)
    end = await fed.loop("train", first, one_round, until=lambda state: len(state.history.rounds) == spec.rounds)
    await fed.withdraw(end.pending)
    best_round, best, last = end.history.best_round, start.with_weights(end.best), start.with_weights(end.latest)
    if best_round != spec.rounds and len({record.validators for record in end.history.rounds}) > 1:
        # The rounds were validated at different sites, so the best may only have met the easiest ones.
        fed.announce("Choosing the best round")
        of_best = await evaluate(fed.within("best"), end.census, best, "val")
        if _rank(await evaluate(fed.within("last"), end.census, last, "val")) >= _rank(of_best):
            best_round, best = spec.rounds, last
    digest = weights_digest(end.latest)
    return Trained(census=end.census, history=end.history, best_round=best_round, best=best, last_digest=digest)


async def _averaged_round(fed: Federation, state: Checkpoint, task: Train) -> tuple[Weights, RoundRecord, Pending]:
    total = await fed.among(state.census.sites_with("train")).sampled().sum("fit", task)
    latest = averaged(state.latest, total)
    val = await evaluate(fed, state.census, task.model.with_weights(latest), "val")
    return latest, await _record(fed, total, val), state.pending


async def _buffered_round(fed: Federation, state: Checkpoint, task: Train) -> tuple[Weights, RoundRecord, Pending]:
    """Validated at the sites that counted in it. They are idle, and the others would keep it waiting."""
    trainers, spec = fed.among(state.census.sites_with("train")), task.spec
    size = spec.buffer_size or math.ceil(len(trainers.sampled().sites) / 2)
    flush = await trainers.flush("fit", task, state.pending, fedbuff.weight_of, size, spec.staleness_cap)
    total, attendance = flush.total, await fed.attendance("fit")
    latest = fedbuff.flushed(state.latest, total, len(attendance.counted), spec.server_learning_rate)
    idle = fed.among(set(attendance.counted) & set(state.census.sites_with("val")))
    tally = await idle.sum(
        "val", Evaluate(model=task.model.with_weights(latest), split="val"), wait_for="those present"
    )
    val = tally.metrics() if tally.confusion.any() else None
    return latest, await _record(fed, total, val), flush.pending


async def _record(fed: Federation, total: Update, val: Metrics | None) -> RoundRecord:
    validators = zlib.crc32(repr((await fed.attendance("val")).counted).encode()) if val else 0
    attendance, loss = await fed.attendance("fit"), total.loss / total.examples
    return RoundRecord(attendance=attendance, train_loss=loss, val=val, validators=validators)


async def evaluate(fed: Federation, census: Census, model: Classifier, split: Split) -> Metrics | None:
    if not (sites := census.sites_with(split)):
        return None
    return (await fed.among(sites).sum(split, Evaluate(model=model, split=split))).metrics()


async def check_outputs(fed: Federation, model: Classifier) -> None:
    """Explaining the wrong output gives scores that look fine and mean nothing, so test the mapping first."""
    fed.announce("Checking the model's classes")
    answers, card = await fed.sum("outputs", CountAnswers(model=model)), model.card
    for name, output, counts in zip(card.classes, card.outputs, answers.counts, strict=True):
        if counts.sum() >= FEWEST_TO_JUDGE and counts[output] < LEAST_AGREEMENT * counts.sum():
            raise InputError(
                f"The model gives output {output_name(output, card.width)} for only {counts[output]} of {counts.sum()} "
                f'images of "{name}". Its most common answer is {output_name(int(counts.argmax()), card.width)}. '
                'Correct spec.model.outputs, or add "train: {}" to train it on these classes.'
            )


def _rank(val: Metrics | None) -> tuple[float, float]:
    return (val.macro_f1, -val.loss) if val else (-1, 0)
