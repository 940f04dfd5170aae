"""The control messages between a hub, its sites and its users. Anything large is a `BlobRef` inside one.

A hub and a site work together only if their protocol versions are equal. Each names its version in a header, which is
the one part of a message that every version can read.
"""

import re
from functools import cache
from typing import Annotated, Literal

from pydantic import Field

from fedcore.bus.blobs import BlobRef, Scope
from fedcore.bus.codec import digest_of, pack
from fedcore.bus.signing import Signature
from fedcore.core.values import IfSet, Jpeg, Value
from fedcore.spec.dataset import ProblemName

PROTOCOL = 2
VERSION_HEADER = "Fedcore-Version"
GREETING = "hub"  # the notice that holds the hub's version, where a site can read it before it has any task
ENDED = 2**62  # a notice's `closed_through` once the run has ended, which closes every task
MAX_ITEMS = 2**18  # in the lists and maps of one message from another party
MAX_RELEASED = 100  # pictures in one message
RETRY = re.compile(r"\.again-\d+(?=\.|$)")  # in the key of a secure sum or an assessment that was started afresh
RunId = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
Sentence = Annotated[str, Field(max_length=1000)]
State = Literal["Pending", "Running", "Suspended", "Succeeded", "Failed", "Cancelled"]
DesiredState = Literal["run", "suspend", "cancel"]
Verdict = Literal["artefact", "real", "unsure"]  # a clinician's, on a cue that a model relies on
Cause = Literal["away", "approval", "trouble", "working", "other run", "idle"]  # why a round waits for a site


@cache
def own_version() -> str:
    from importlib.metadata import version

    return f"{version('fedcore-xai')}, protocol {PROTOCOL}"


def incompatibility(peer: Literal["hub", "site"], version: str | None) -> str | None:
    """Says which side to upgrade, if the peer's `version` has another protocol. A peer that names none is older."""
    named = re.search(r"protocol (\d{1,6})", version or "")
    if (theirs := int(named[1]) if named else 0) == PROTOCOL:
        return None
    this = "site" if peer == "hub" else "hub"
    return (
        f"The {peer} has {f'fedcore {version:.60}' if named else 'an older fedcore'}, and the {this} has "
        f"fedcore {own_version()}. Upgrade the {peer if theirs < PROTOCOL else this}."
    )


class Pairing(Value):
    """What the sites derive their pairwise masks from, in a secure sum that waits for all of them."""

    keys: dict[str, Annotated[bytes, Field(min_length=32, max_length=32)]]  # each site's public key for the run
    nonce: Annotated[bytes, Field(min_length=16, max_length=16)]
    threshold: int  # the fewest sites whose shares of site-level noise must add up to enough


class Masking(Value):
    """The secure aggregation session for which a site must mask its reply."""

    session: str  # of the secure sum
    peers: list[str]  # the sites with which it masks, itself included
    pairing: Annotated[Pairing | None, IfSet] = None  # None if the peers have shared secrets for this session


class EarlierSplits(Value):
    """The earlier run whose splits are kept by a run that starts from its model, such as an `undo`."""

    run: RunId | None  # None if its folder has lost its id. The same data is then split the same way again.
    by_hash_alone: bool  # whether that run is from fedcore 0.1.0, which split by hash and recorded no splits


class Fold(Value):
    """One fold of a cross-validation, in which the sites split their examples anew."""

    number: int = Field(ge=1)
    of: int = Field(ge=2)


class Assignment(Value):
    """One task for one site, as it waits in the site's queue."""

    run: RunId
    step: Annotated[Scope, Field(max_length=1000)]
    # Where the step began in the journal. A site's next task shows that its earlier ones have closed.
    order: Annotated[int, Field(ge=0, le=ENDED)]
    dataset: Sentence
    classes: list[str] | None  # those that the experiment limits itself to
    seed: int
    task: Sentence  # a registered name
    parameters: BlobRef
    most_bytes: int  # the size limit of the reply
    counted: list[str] = Field(default_factory=list)  # earlier steps whose staged state the site is to recall or keep
    masking: Annotated[Masking | None, IfSet] = None
    experiment: Annotated[str, Field(max_length=100)] | None = None  # its name, for the site's audit log
    is_proposed: bool = False  # whether the hub has posted a Proposal
    data_seal: Sentence | None = None  # of the data that the site had when it was counted
    earlier_splits: Annotated[EarlierSplits | None, IfSet] = None
    problem: Annotated[ProblemName | None, IfSet] = None  # the experiment's `task`, if it names one
    fold: Annotated[Fold | None, IfSet] = None
    check: Annotated[int | None, IfSet] = Field(None, ge=1)  # a drift check's number. It reads the data afresh.

    @property
    def first_try(self) -> str:
        """The step's key, the same for every try of a secure sum."""
        return RETRY.sub("", self.step)

    @property
    def digest(self) -> str:
        """A digest of all that the reply depends on. A hub that has lost some of its store can reuse a step's key."""
        return digest_of(pack([self.step, self.task, self.parameters.body, self.masking, self.counted[:1]]))


class Proposal(Value):
    """The description of a run, which its sites can inspect before they answer any task."""

    format: Literal[1] = 1
    run: RunId
    name: Annotated[str, Field(max_length=100)]
    experiment: str  # JSON
    upload: Sentence | None  # the digest of the files that came with it
    signature: Signature | None = None

    @property
    def signed_parts(self) -> tuple[str | None, ...]:
        return self.run, self.name, self.experiment, self.upload

    @property
    def signer(self) -> Signature | None:
        """The signature, if there is one and it is valid."""
        return self.signature if self.signature and self.signature.holds_for(*self.signed_parts) else None


class Released(Value):
    """What a site's staff have chosen to send about a finished run: names, pictures, and verdicts on its cues."""

    names: dict[Sentence, Annotated[str, Field(max_length=200)]]  # by concept. An empty name withdraws the earlier.
    pictures: list[tuple[Sentence, Jpeg]] = Field(max_length=MAX_RELEASED)
    verdicts: Annotated[dict[Sentence, Verdict] | None, IfSet] = None  # by the cue's id


class Failure(Value):
    """Why a task or a run has failed."""

    message: str
    bad_input: bool = False
    may_pass: bool = False  # whether the failure may be transient, and so worth a retry
    store_is_damaged: Annotated[bool, IfSet] = False  # of a run: the hub has lost something that it needs
    code: Annotated[Sentence | None, IfSet] = None  # the `code` of the FedcoreError


class Setbacks(Value):
    """The faults that made a site's reply differ from that of an undisturbed run."""

    lost: list[Sentence] = Field(default_factory=list, max_length=10)  # kinds of staged state that it did without
    repeats: int = Field(0, ge=0, le=10**6)  # earlier noisy replies to the same step, each of which spent privacy


class Reply(Value):
    """A site's answer to an assignment: a reference to the task's result, or a failure."""

    outcome: BlobRef | Failure
    answers: Sentence | None = None  # the digest of its assignment
    setbacks: Setbacks | None = None


class Notice(Value):
    """Tells a run's sites which tasks are no longer wanted. A stale notice is incomplete, but never wrong."""

    closed_through: int = 0  # compared with `Assignment.order`
    still_open: list[int] = Field(default_factory=list)  # the orders of asynchronous tasks that are still wanted

    def closes(self, assignment: Assignment) -> bool:
        return assignment.order <= self.closed_through and assignment.order not in self.still_open


class SiteStatus(Value):
    """A site's heartbeat."""

    site: str
    datasets: list[str] = Field(default_factory=list)
    is_busy: bool = False
    run: str = ""
    step: str = ""
    progress: float = Field(0.0, ge=0, le=1)  # through that step's task; 1 once the reply is stored
    trouble: Sentence | None = None
    slack: float = Field(1.0, ge=1, le=1000)  # the factor by which its heartbeat interval is stretched
    holding: list[str] = Field(default_factory=list)  # the runs that wait for its owner's approval
    # When it last refused a second process under its login, in seconds since the epoch.
    refused_another_at: Annotated[float | None, Field(ge=0, le=1e11), IfSet] = None
    version: Annotated[str | None, IfSet] = None  # from the message's header


class Request(Value):
    """A run's Experiment and desired state. Only users write it."""

    format: Literal[1] = 1
    name: str
    id: str
    experiment: str  # JSON, so that a coordinator of any version can read the rest
    wish: DesiredState = "run"
    most_asks: int | None = None  # the attempts allowed to a site whose failures may be transient
    upload: BlobRef | None = None  # a model that was trained elsewhere
    pool: str | None = None  # in a simulation: the site that has every image, for the centralised baseline
    signature: Annotated[Signature | None, IfSet] = None

    @property
    def proposal(self) -> Proposal:
        body = self.upload and self.upload.body
        upload = digest_of(body) if isinstance(body, bytes) else body
        return Proposal(
            run=self.id, name=self.name, experiment=self.experiment, upload=upload, signature=self.signature
        )


class Holder(Value):
    """The coordinator that holds a lease."""

    name: str  # kept when the coordinator is restarted
    token: str  # unique to the process


class Plotted(Value):
    """One round's metrics."""

    round: int
    scalars: dict[str, float]  # by their tags in TensorBoard


class Awaited(Value):
    """A site that a round waits for."""

    site: str
    cause: Cause
    reason: str  # in words
    progress: float = 0  # through its task


class RunStatus(Value):
    """A run's observed state. It is also the run's lease: its holder rewrites it by compare-and-set."""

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
    news: str | None = None  # the latest round's metrics, as a status line
    plotted: Plotted | None = None  # the same, as numbers
    sites: dict[str, str] = Field(default_factory=dict)  # each site's state, in words
    versions: Annotated[dict[str, str] | None, IfSet] = None  # each site's version of fedcore
    troubles: list[str] = Field(default_factory=list)  # the sites' troubles, whether or not they hold the run up
    awaited: Annotated[list[Awaited] | None, IfSet] = None  # those in trouble first
    more_awaited: Annotated[int | None, IfSet] = None  # the number of sites that `awaited` has no room for
    checks_passed: bool = False  # until then, a failed run has cost nothing
    failure: Failure | None = None  # if the state is Suspended, it says that the run needs another version of fedcore
    results: BlobRef | None = None
