"""How another analysis looks at the model after each round, and has a say in training, without training knowing it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fedcore.federation.steps import Federation, WaitFor
from fedcore.models.classifier import Classifier
from fedcore.values import Nothing, Value

Seen = TypeVar("Seen", bound=Value)


@dataclass(frozen=True)
class Observer(Generic[Seen]):
    """What it has `Seen` is committed with each round."""

    start: Seen
    # Given the sites that validated, the model, what it had seen, their accuracy, and how long to wait for them.
    observe: Callable[[Federation, Classifier, Seen, float | None, WaitFor], Awaitable[Seen]]
    merit: Callable[[Seen], float] = lambda seen: 0  # added to the latest round's macro-F1 in choosing the best
    preferences: Callable[[Seen], dict[str, float]] = lambda seen: {}  # by site: log-odds of being sampled
    news: Callable[[Seen], list[str]] = lambda seen: []  # of the latest round, for people to read
    scalars: Callable[[Seen], dict[str, float]] = lambda seen: {}  # the same, to be plotted


async def _look_away(*_: object) -> Nothing:
    return Nothing()


NOBODY = Observer(Nothing(), _look_away)
