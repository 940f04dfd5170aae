"""What is recorded of each round, and which round is the best. Only validation images have a say in it."""

from fedcore.bus.journal import Attendance
from fedcore.spec.train import TrainSpec
from fedcore.training.metrics import Metrics
from fedcore.training.schedule import Settings
from fedcore.values import Value


class RoundRecord(Value):
    attendance: Attendance
    settings: Settings
    train_loss: float | None  # with noise, it stays at the sites
    val: Metrics | None
    validators: int  # a checksum of the sites that counted in `val`
    merit: float = 0  # an observer's addition to its macro-F1

    def rank(self, val: Metrics | None) -> tuple[float, float]:
        return (val.macro_f1 + self.merit, -val.loss) if val else (-float("inf"), 0)

    def scalars(self) -> dict[str, float]:
        val = {f"val/{name}": value for name, value in self.val.as_written().items()} if self.val else {}
        loss = {} if self.train_loss is None else {"train/loss": self.train_loss}
        return {**loss, "train/learningRate": self.settings.learning_rate, **val}


class History(Value):
    rounds: list[RoundRecord]

    @property
    def best_round(self) -> int:
        """From 1. Ties go to the lower loss, and with no validation images the last round is taken."""
        return max((record.rank(record.val), number) for number, record in enumerate(self.rounds, 1))[1]

    def is_complete(self, spec: TrainSpec) -> bool:
        done, stopping = len(self.rounds), spec.early_stopping
        return done == spec.rounds or bool(done and stopping and done - self.best_round >= stopping.patience)
