"""The state of the sites' queues in a single broker's store."""

import shutil
from pathlib import Path

from fedcore.bus import subjects
from fedcore.bus.accounts import HUB


def forget_queues(store: Path) -> None:
    """Removes what the stopped broker remembers of its deliveries. The tasks stay, and are delivered again.

    The coordinator makes each queue anew, but only if none is in the way: nats-server can neither use nor delete one
    whose files are damaged.
    """
    shutil.rmtree(store / "jetstream" / HUB / "streams" / subjects.TASKS / "obs", ignore_errors=True)
