"""The small messages. Whatever is large is a parcel inside one."""

from typing import Literal

from fedcore.bus.blobs import Parcel
from fedcore.bus.values import Value


class Assignment(Value):
    run: str
    step: str
    dataset: str
    classes: list[str] | None  # those that the experiment limits itself to
    seed: int
    task: str  # a registered name
    parameters: Parcel


class Failure(Value):
    message: str
    bad_input: bool = False


class Reply(Value):
    outcome: Parcel | Failure


class SiteStatus(Value):
    site: str
    run: str = ""
    step: str = ""
    progress: float = 0.0  # through that step's task; 1 once the reply is stored


class RunStatus(Value):
    request: int  # the sequence of the request that this answers
    state: Literal["Running", "Succeeded", "Failed"] = "Running"
    stage: str = "Starting"
    progress: float = 0.0  # through the stage
    waiting: str | None = None
    checks_passed: bool = False  # until then, a failed run has cost nothing
    failure: Failure | None = None
    results: Parcel | None = None
