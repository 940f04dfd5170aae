"""The `Strategy` interface: how one round of local training becomes the next global model.

Both sides load a strategy, each from its own installed packages: only its name and its settings travel.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple

from pydantic import Field

from fedcore.analyses.training.update import Contribution
from fedcore.core.entry_points import entry_point
from fedcore.core.errors import InputError
from fedcore.core.own_code import check_available, reference_in
from fedcore.core.values import IfSet, Value
from fedcore.models.classifier import Weights
from fedcore.protocol.federation import Federation, Pending
from fedcore.protocol.site import staged
from fedcore.spec.conflicts import privacy_conflicts
from fedcore.spec.experiment import ParticipationSpec, Spec
from fedcore.spec.loading import as_text, section_from
from fedcore.spec.sections import Section
from fedcore.spec.train import PLUGIN, ROBUST, STRATEGIES, Needs, TrainSpec

if TYPE_CHECKING:
    from torch import Tensor

    from fedcore.analyses.training.tasks import Train

FIT = "fit"  # the key of the step in which the sites train


class Moments(Value):
    """A server optimiser's running first and second moments."""

    first: Weights = Field(default_factory=dict)
    second: Weights = Field(default_factory=dict)


class StrategyState(Value):
    """What a strategy carries from one round to the next at the hub. It is journalled, so it survives a restart."""

    moments: Moments = Moments()
    pending: Pending = Pending()  # the tasks that an asynchronous round left at the sites
    arrays: Annotated[Weights | None, IfSet] = None  # anything else, by name


@staged("Strategy")
class SiteState(Value):
    """What a strategy's site half carries from one round to the next. It never leaves the site."""

    arrays: Weights


@dataclass(frozen=True)
class Round:
    """What a strategy is given for one round."""

    task: "Train"  # to be sent under the key FIT
    state: StrategyState  # as the last round left it
    preferences: Mapping[str, float]  # for `fed.sampled`
    tracks_contributions: bool  # does the run have provenance?

    @property
    def spec(self) -> TrainSpec:
        return self.task.spec

    @property
    def weights(self) -> Weights:
        """The global weights before the round."""
        return self.task.model.weights


class Step(NamedTuple):
    """What a strategy makes of one round."""

    weights: Weights
    loss: float  # the mean training loss
    state: StrategyState
    contributions: Iterable[Contribution] = ()  # read only if the round tracks them
    divisor: float = 1  # of the summed updates, in a plain mean


class SiteHalf:
    """A strategy's part in one site's local training. It is given no data, and has no way of its own to the hub."""

    def correct(self, parameters: Mapping[str, "Tensor"], gradients: Mapping[str, "Tensor"]) -> Mapping[str, "Tensor"]:
        """A hook on the gradients, which is called before each step of the local optimiser.

        Args:
            parameters: The trained parameters by name, as they are now.
            gradients: Their gradients. Under DP-SGD these have already been clipped and noised.

        Returns:
            The gradients to follow, under the same names. Change neither argument in place.
        """
        return gradients

    def finish(self, weights: Weights) -> tuple[Weights, Weights | None]:
        """Ends the round at the site.

        Args:
            weights: The site's weights after local training.

        Returns:
            The state for the site's next round, and the extras to send with its update, or None.
        """
        return {}, None


class Strategy(Section):
    """An aggregation strategy, which a package offers under the entry point `fedcore.strategies`.

    Its fields are its settings, and `spec.train.strategySettings` gives their values.

    Attributes:
        needs: What it asks of a run. Its conflicts with privacy and with other settings follow from these.
            "single updates": it reads each site's own update, which secure aggregation hides.
            "asynchrony": a round does not wait for all of its sites.
            "server optimiser": its step is not the plain mean of the updates.
            "exact updates": it cannot work with clipping, noise or compression.
            "site state": its site half keeps state between rounds.
        weighs_by_examples: Whether a site weights its update by its number of examples, or by 1.

    Example:
        >>> class Damped(Strategy):
        ...     needs = frozenset({"server optimiser"})
        ...     rate: float = 0.5
        ...
        ...     async def step(self, fed: Federation, round: Round) -> Step:
        ...         total = await fed.sampled(round.preferences).sum(FIT, round.task)
        ...         step = {name: self.rate * delta for name, delta in total.mean_change().items()}
        ...         return Step(stepped(round.weights, step, total), total.loss / total.examples, round.state)
    """

    needs: ClassVar[Needs] = frozenset()
    weighs_by_examples: ClassVar[bool] = True

    @abstractmethod
    async def step(self, fed: Federation, round: Round) -> Step:
        """Runs one round at the hub. It is run again after a restart, so it must depend on its arguments alone.

        Args:
            fed: All the sites that have training data.
            round: The task, which it must send once under the key `FIT`, and its own state.

        Returns:
            The next global weights and state, and each site's contribution.
        """

    def site_half(self, task: "Train", state: Weights) -> SiteHalf | None:
        """Begins a round at a site.

        Args:
            task: The round's task. Its `broadcast` holds what `step` put there.
            state: What the site's last round that counted left. It is empty at first, and without "site state".

        Returns:
            The strategy's part in local training, or None if it has none.
        """
        return None

    def zero_extras(self, task: "Train") -> Weights | None:
        """Declares the extras of an update, as float arrays of zeros. They are checked and masked with the update."""
        return None

    def check(self, spec: TrainSpec) -> None:
        """Raises InputError for a recipe with which the method would be wrong."""

    def min_sites(self, spec: TrainSpec) -> int:
        """The fewest updates with which a round is sound."""
        return 1

    def contribution_decay(self, spec: TrainSpec) -> float:
        """The server's momentum, for provenance: the share of a contribution that each round leaves to later ones."""
        return 0


def strategy_of(spec: TrainSpec) -> Strategy:
    """The installed strategy that the recipe names, with its settings, once it has accepted the recipe."""
    kind, settings = _installed(spec.strategy.removeprefix(PLUGIN)), spec.strategy_settings
    strategy = section_from(kind, as_text(settings or {}), within=("spec", "train", "strategySettings"))
    for conflict in spec.conflicts_with(kind.needs):
        raise InputError(f"spec.train.{conflict.field} {conflict}")
    strategy.check(spec)
    return strategy


def check_installed(spec: Spec) -> None:
    """The checks of the strategy and the trainer that validation leaves out, as they need the installed packages."""
    if spec.train is None:
        return
    if spec.train.trainer and not reference_in(spec.train.trainer):
        check_available(spec.train.trainer, "trainer")
    for conflict in privacy_conflicts(spec, strategy_of(spec.train).needs):
        raise InputError(f"spec.{conflict.field} {conflict}")


def check_enough_sites(spec: TrainSpec, participation: ParticipationSpec, trainers: int) -> None:
    fewest = min(participation.sample_size(trainers), participation.quorum or trainers)
    if (needed := strategy_of(spec).min_sites(spec)) > max(fewest, 1):
        purpose = f"To withstand {spec.faulty_sites} faulty, " if spec.strategy in ROBUST else ""
        raise InputError(
            f"{purpose}{spec.strategy} needs {needed} sites in every round, and a round here may have {fewest}. "
            "Add sites, raise participation.quorum or fraction, or change the strategy."
        )


@cache
def _installed(name: str) -> type[Strategy]:
    kind = entry_point(STRATEGIES, name).load()
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise InputError(f'"{name}" under the entry point "{STRATEGIES}" is not a subclass of fedcore.plugin.Strategy.')
    return kind
