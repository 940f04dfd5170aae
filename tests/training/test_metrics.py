import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import accuracy_score, f1_score, log_loss

from fedcore.analyses.training.history import History, RoundRecord, next_settings
from fedcore.bus.journal import Participation
from fedcore.problems.multiclass import Multiclass
from fedcore.problems.tallies import ValidationMetrics
from fedcore.protocol.sums import Sum
from fedcore.spec.train import TrainSpec
from tests.evaluation.cases import cases_of


@given(st.integers(0, 2**32), st.integers(1, 40))
def test_summed_tallies_give_scikit_learns_pooled_metrics(seed, count):
    random = np.random.default_rng(seed)
    logits, labels = random.normal(size=(count, 5)), random.integers(0, 4, count)
    running = Sum(Multiclass().zero("validation", "abcde"))
    for rows in np.array_split(np.arange(count), 3):
        running.add(cases_of(logits[rows], labels[rows]).tally())
    predicted = logits.argmax(axis=1)
    assert running.total().metrics().model_dump(exclude_none=True) == pytest.approx(
        {
            "accuracy": accuracy_score(labels, predicted),
            "macro_f1": f1_score(labels, predicted, average="macro"),
            "weighted_f1": f1_score(labels, predicted, average="weighted"),
            "loss": log_loss(labels, softmax(logits, axis=1), labels=range(5)),
        }
    )


@pytest.mark.parametrize(
    ("scores", "best"), [([(0.5, 1), (0.9, 2), (0.7, 0)], 2), ([(1, 0.2), (1, 0.1), (1, 0.3)], 2), ([None, None], 2)]
)
def test_the_best_round_has_the_top_macro_f1_then_the_lowest_loss(scores, best):
    nobody = Participation(counted=[], missing={}, rejected={})
    metrics = [
        score and ValidationMetrics(accuracy=0, macro_f1=score[0], weighted_f1=0, loss=score[1]) for score in scores
    ]
    settings = next_settings(TrainSpec(), [])
    rounds = [RoundRecord(validators=0, attendance=nobody, settings=settings, train_loss=0, val=val) for val in metrics]
    assert History(rounds=rounds).best_round == best
