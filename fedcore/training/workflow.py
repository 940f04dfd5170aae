"""Rounds of FedAvg, each followed by validation. The best round by macro-F1 gives the run's model."""

from fedcore.bus.journal import Attendance
from fedcore.bus.values import Value
from fedcore.census.workflow import Census
from fedcore.data.manifest import Split
from fedcore.errors import InputError
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Classifier, Weights, weights_digest
from fedcore.models.outputs import output_name
from fedcore.spec.experiment import TrainSpec
from fedcore.training.fedavg import averaged
from fedcore.training.metrics import Metrics
from fedcore.training.tasks import CountAnswers, Evaluate, Train

LEAST_AGREEMENT = 0.1  # of a class's images whose top output is the class's own; chance is 0.001 on ImageNet
FEWEST_TO_JUDGE = 5


class RoundRecord(Value):
    attendance: Attendance
    train_loss: float
    val: Metrics | None


class History(Value):
    rounds: list[RoundRecord]

    @property
    def best_round(self) -> int:
        """From 1. Ties go to the lower loss, and with no validation images the last round is taken."""
        ranks = [(r.val.macro_f1, -r.val.loss, n) if r.val else (0, 0, n) for n, r in enumerate(self.rounds, 1)]
        return max(ranks)[2]


class Checkpoint(Value):
    history: History
    latest: Weights
    best: Weights


class Trained(Value):
    history: History
    best: Classifier
    last_digest: str


async def train(fed: Federation, census: Census, start: Classifier, spec: TrainSpec) -> Trained:
    async def one_round(fed: Federation, state: Checkpoint) -> Checkpoint:
        fed.announce("Training", len(state.history.rounds), spec.rounds)
        trainers = fed.among(census.sites_with("train")).sampled()
        update = await trainers.sum("fit", Train(model=start.with_weights(state.latest), spec=spec))
        latest = averaged(state.latest, update)
        record = RoundRecord(
            attendance=await fed.attendance("fit"),
            train_loss=update.loss / update.examples,
            val=await evaluate(fed, census, start.with_weights(latest), "val"),
        )
        history = History(rounds=[*state.history.rounds, record])
        is_best = history.best_round == len(history.rounds)
        return Checkpoint(history=history, latest=latest, best=latest if is_best else state.best)

    first = Checkpoint(history=History(rounds=[]), latest=start.weights, best=start.weights)
    end = await fed.loop("train", first, one_round, until=lambda state: len(state.history.rounds) == spec.rounds)
    return Trained(history=end.history, best=start.with_weights(end.best), last_digest=weights_digest(end.latest))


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
