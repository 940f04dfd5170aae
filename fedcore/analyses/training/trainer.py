"""The `LocalTrainer` interface: a site's training loop within one round. Importing it does not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedcore.analyses.training.history import Settings
from fedcore.spec.train import TrainSpec

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.utils.data import Dataset


class Sample(NamedTuple):
    """One training example, or a batch of them, on the model's device."""

    input: "Tensor"  # preprocessed and augmented. Behind a frozen backbone without augmentation, its cached features.
    target: "Tensor"  # the index of its class, a 1 or 0 for each label, its number in standard units, or its mask


class TrainStats(NamedTuple):
    """What a trainer reports of a round."""

    loss: float  # the mean over the examples that it trained on


@dataclass(frozen=True)
class TrainContext:
    """What fedcore gives a trainer for one round."""

    spec: TrainSpec  # the Experiment's recipe
    settings: Settings  # this round's learning rate, epochs and loss, after overrides and plateaus
    random: np.random.Generator  # from the seed, the site and the round. torch's generator has been seeded from it.
    loss: Callable[["Tensor", "Tensor"], "Tensor"]  # the recipe's mean loss of a batch's outputs and targets
    correct_gradients: Callable[[], None]  # the strategy's hook. Call it between `backward()` and the optimiser's step.
    has_gradient_hook: bool  # if not, `correct_gradients` does nothing
    progress: Callable[[int, int], None]  # takes the steps done and their total. Call it in every step.


class LocalTrainer(ABC):
    """A site's training loop, which `train.trainer` names in a file, or by its entry point in `fedcore.trainers`.

    It only changes the model's weights. fedcore takes the difference from the global weights, and clips, masks and
    logs it. Record-level differential privacy needs fedcore's own loop, so it is refused with any other trainer.

    Example:
        >>> class Plain(LocalTrainer):
        ...     def fit(self, model, data, context):
        ...         optimiser, losses = torch.optim.SGD(model.parameters(), context.settings.learning_rate), []
        ...         for batch in DataLoader(data, context.spec.batch_size, shuffle=True):
        ...             optimiser.zero_grad()
        ...             (loss := context.loss(model(batch.input), batch.target)).backward()
        ...             context.correct_gradients()
        ...             optimiser.step()
        ...             losses.append(loss.item())
        ...         return TrainStats(loss=fmean(losses))
    """

    @abstractmethod
    def fit(self, model: "nn.Module", data: "Dataset[Sample]", context: TrainContext) -> TrainStats:
        """Trains the model in place for one round. Each round has a new trainer.

        Args:
            model: Maps a batch of inputs to logits for the run's classes. It is in training mode, and only the
                parameters that the recipe trains require gradients.
            data: The site's training examples. Load them in this process, with `num_workers=0`.
            context: The recipe, the round's settings and the strategy's hook.

        Returns:
            The mean training loss.
        """
