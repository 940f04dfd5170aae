"""Each site's contribution to a model's weights, as plain data and as files. It imports no torch.

The tensors that training changes are flattened into one vector, so that a site's share of a score is a dot product.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError

from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.subjects import token
from fedcore.core.errors import InputError
from fedcore.core.files import read_checked, write_checked
from fedcore.core.values import Array, Value
from fedcore.models.tensor_files import read_tensor_file, write_tensor_file

FORMAT = 1


class Layout(Value):
    """The order and shapes of the tensors in a flattened vector of weights."""

    parameters: dict[str, tuple[int, ...]]  # the shape of each
    statistics: dict[str, tuple[int, ...]]  # such as BatchNorm's. They follow the parameters.

    @property
    def size(self) -> int:
        return sum(map(math.prod, (self.parameters | self.statistics).values()))

    @property
    def first_statistic(self) -> int:
        return sum(map(math.prod, self.parameters.values()))

    def places(self) -> Iterator[tuple[str, slice, tuple[int, ...]]]:
        start = 0
        for name, shape in (self.parameters | self.statistics).items():
            yield name, slice(start, start := start + math.prod(shape)), shape

    def vector(self, weights: dict[str, Array]) -> np.ndarray:
        return np.concatenate([np.ravel(weights[name]) for name, _, _ in self.places()], dtype=np.float32)

    def weights(self, vector: np.ndarray) -> dict[str, Array]:
        return {name: vector[place].reshape(shape) for name, place, shape in self.places()}


class Contributions(Value):
    """Flattened weights, with one vector for each site.

    For a whole run, these are the initial weights and each site's part in the change since. For one round, they are the
    weights at its end and each site's unweighted update.
    """

    layout: Layout
    weights: Array  # (layout.size,)
    sites: list[str]
    by_site: Array  # (sites, layout.size)

    def laid_out_as(self, layout: Layout) -> Self:
        """The same values in the order of `layout`, which must have the same tensors."""
        weights, *by_site = (layout.vector(self.layout.weights(row)) for row in (self.weights, *self.by_site))
        return type(self)(layout=layout, weights=weights, sites=self.sites, by_site=np.stack(by_site))

    def save(self, path: Path) -> None:
        metadata = {"format": FORMAT, "sites": self.sites, "layout": self.layout.model_dump()}
        arrays = {"weights": self.weights, "bySite": self.by_site}
        write_tensor_file(path, arrays, metadata, with_digest=False, is_large=True)

    @classmethod
    def load(cls, path: Path, model: dict[str, Array]) -> Self:
        """Loads the file, and checks that its layout fits the weights in `model`."""
        try:
            arrays, metadata = read_tensor_file(path, path, FORMAT)
            weights, by_site = arrays["weights"], arrays["bySite"]
            found = cls(layout=metadata["layout"], weights=weights, sites=metadata["sites"], by_site=by_site)
            found._check(model)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} cannot be read ({error!s:.200}). Copy it again from its run.") from None
        return found

    def _check(self, model: dict[str, Array]) -> None:
        size = self.layout.size
        is_whole = (self.weights.shape, self.by_site.shape) == ((size,), (len(self.sites), size))
        if not is_whole or any(model[name].shape != shape for name, _, shape in self.layout.places()):
            raise ValueError("it is of another model")


def excess_share(along: np.ndarray, squared_norm: float, sites: int, has_moved: ArrayLike = True) -> np.ndarray:
    """How far a site's share of a tensor's total change exceeds an even share among the `sites` that moved it.

    A site's contribution is a multiple of the total, plus an orthogonal residual. The multiple mostly measures the
    site's size, and would put the largest site first for every class. So a site's credit is its contribution less this
    much of the total: an even share, and its own residual. The credits still add up to the total.

    `along` is the dot product of the contribution, or of each site's, with the total, and `squared_norm` the total's.
    """
    return along / squared_norm - np.divide(has_moved, sites) if squared_norm > 0 else np.zeros_like(along)


class RunContributions(NamedTuple):
    """A run's contributions: in total, and in each kept round."""

    whole_run: Contributions  # up to the best round
    rounds: list[tuple[int, Contributions]]
    kept_at: list[str] | None = None  # the sites that keep their own contributions, of which `whole_run` has none


class OwnContribution(Value):
    """One site's contribution, which under secure aggregation only that site has. It outlasts the run."""

    format: Literal[1] = 1
    added: Array  # (layout.size,): the sum of its weighted updates
    credited: Array  # the same, less its `excess_share` of all sites' change

    def save(self, records: Path, run: str) -> None:
        write_checked(_path(records, run), pack(self))

    @classmethod
    def load(cls, records: Path, run: str) -> Self:
        """Loads a site's file. Version 0.1 stored it without a digest, and a damaged newer file cannot pass for one."""
        try:
            return unpack(cls, read_checked(path := _path(records, run)) or path.read_bytes())
        except (FileNotFoundError, MalformedError):
            raise InputError("It no longer has its account of that run.") from None

    def scores(self, gradients: np.ndarray, is_credited: bool) -> np.ndarray:
        if gradients.shape[1:] != self.added.shape:
            raise InputError("Its account of that run is of another model.")
        return (gradients @ (self.credited if is_credited else self.added)).astype(float)


class Query(Value):
    """What `fedcore trace` asks the sites."""

    run: str
    sites: list[str]
    gradients: Array  # (inputs, layout.size)


class Answers(Value):
    scores: dict[str, Array]  # by site, one for each input
    reasons: dict[str, str]  # why the other sites gave none


def _path(records: Path, run: str) -> Path:
    return records / f"account.{token(run)}"


def layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]
