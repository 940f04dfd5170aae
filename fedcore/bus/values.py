"""The base of everything that travels or is journalled: a typed, frozen record that may hold arrays."""

from typing import TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict

Array: TypeAlias = np.ndarray


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)
