"""A site's own part in a model, which under secure aggregation only that site has. It outlasts the run. No torch."""

from pathlib import Path
from typing import Literal, Self

import numpy as np

from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.subjects import token
from fedcore.errors import InputError
from fedcore.files import read_checked, write_checked
from fedcore.values import Array, Value


class OwnAccount(Value):
    format: Literal[1] = 1
    added: Array  # (layout.size,): the sum of its weighted updates
    credited: Array  # the same, with an even share of the direction that all sites took in place of its own

    def save(self, records: Path, run: str) -> None:
        write_checked(_path(records, run), pack(self))

    @classmethod
    def load(cls, records: Path, run: str) -> Self:
        """Version 0.1 stored it without a digest. A damaged file with one cannot pass for that."""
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
