"""What every step of one run shares: its identity, its connection, and how far it has come."""

from dataclasses import dataclass, field

from fedcore.bus.hub import Hub
from fedcore.bus.messages import RunStatus
from fedcore.federation.presence import Presence
from fedcore.spec.experiment import Spec


@dataclass
class Stage:
    """For people to watch. Nothing is decided by it."""

    name: str = "Starting"
    done: int = 0
    total: int = 1
    current: float = 0  # through the part after those that are done
    waiting: str | None = None

    @property
    def progress(self) -> float:
        return min(1, (self.done + self.current) / self.total)


@dataclass
class Run:
    id: str
    spec: Spec
    hub: Hub
    presence: Presence
    stage: Stage = field(default_factory=Stage)
    checks_passed: bool = False

    def status(self, request: int) -> RunStatus:
        return RunStatus(
            request=request,
            stage=self.stage.name,
            progress=self.stage.progress,
            waiting=self.stage.waiting,
            checks_passed=self.checks_passed,
        )
