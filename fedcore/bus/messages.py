"""The small messages. Whatever is large is a parcel inside one."""

from typing import Annotated, Literal

from pydantic import Field

from fedcore.bus.blobs import Parcel
from fedcore.bus.values import Value

ENDED = 2**62
Sentence = Annotated[str, Field(max_length=1000)]
State = Literal["Pending", "Running", "Suspended", "Succeeded", "Failed", "Cancelled"]
Wish = Literal["run", "suspend", "cancel"]


class Assignment(Value):
    run: str
    step: str
    order: int  # where the step began in the journal. A site's next task shows that its earlier ones have closed.
    dataset: str
    classes: list[str] | None  # those that the experiment limits itself to
    seed: int
    task: str  # a registered name
    parameters: Parcel
    most_bytes: int  # of the reply
    counted: list[str] = Field(default_factory=list)  # earlier steps whose staged state the site is to recall or keep


class Failure(Value):
    message: str
    bad_input: bool = False
    may_pass: bool = False  # is it worth asking again?


class Reply(Value):
    outcome: Parcel | Failure


class Notice(Value):
    """Tells a run's sites which tasks are no longer wanted. An old notice is never wrong, only behind."""

    closed_through: int = 0  # an order
    still_open: list[int] = Field(default_factory=list)

    def closes(self, assignment: Assignment) -> bool:
        return assignment.order <= self.closed_through and assignment.order not in self.still_open


class SiteStatus(Value):
    site: str
    datasets: list[str] = Field(default_factory=list)
    is_busy: bool = False
    run: str = ""
    step: str = ""
    progress: float = Field(0.0, ge=0, le=1)  # through that step's task; 1 once the reply is stored
    trouble: Sentence | None = None
    slack: float = Field(1.0, ge=1, le=1000)  # its heartbeats are so many times rarer than usual


class Request(Value):
    """What users want of a run. They alone write it."""

    format: Literal[1] = 1
    name: str
    id: str
    experiment: str  # JSON, so that a coordinator of any version can read the rest
    wish: Wish = "run"
    most_asks: int | None = None  # of a site that keeps failing for a reason that may pass
    upload: Parcel | None = None  # a model that was trained elsewhere
    pool: str | None = None  # in a simulation: the site that has every image, for the centralised baseline


class Holder(Value):
    name: str  # the coordinator's, which it keeps when it is restarted
    token: str  # the process's


class Plotted(Value):
    round: int
    scalars: dict[str, float]  # by their tags in TensorBoard


class RunStatus(Value):
    """How a run stands. It is also the run's lease: its holder rewrites it by compare-and-set."""

    format: Literal[1] = 1
    request: int = 0  # the sequence of the request that this answers
    state: State = "Pending"
    holder: Holder | None = None
    written: float = 0.0  # seconds since the epoch; only for people to read
    stage: str = "Starting"
    done: int = 0
    total: int = 1
    progress: float = 0.0  # through the stage
    waiting: str | None = None
    news: str | None = None  # the latest round's figures
    plotted: Plotted | None = None  # the same, as numbers
    sites: dict[str, str] = Field(default_factory=dict)  # how each stands, in words
    troubles: list[str] = Field(default_factory=list)  # the worst of those, whether or not they hold the run up
    checks_passed: bool = False  # until then, a failed run has cost nothing
    failure: Failure | None = None  # with the state Suspended, the run needs another version of fedcore
    results: Parcel | None = None
