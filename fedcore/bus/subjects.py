"""Every subject and stream. docs/architecture.md says who may use which.

A run's id is hexadecimal, and a step's key is tokens joined by dots, so keys nest as subjects do. A site's name is
its owner's text, and only ever appears escaped.
"""

import re

TASKS, BROADCAST, JOURNAL, KEPT, RUNS = "TASKS", "BROADCAST", "JOURNAL", "KEPT", "RUNS"
HUB_STREAMS = {TASKS: "fc.task.>", BROADCAST: "fc.cast.>", JOURNAL: "fc.journal.>", KEPT: "fc.kept.>", RUNS: "fc.run.>"}
EVERY_STATUS = "fc.status.*"
EVERY_REQUEST = "fc.run.*.request"


def token(site: str) -> str:
    """Safe in a subject, a stream's name and a path, even where the file system ignores case."""
    return re.sub(rb"[^a-z0-9-]", lambda found: b"_%02x" % found[0][0], site.encode()).decode()


def task(site: str, run: str, step: str) -> str:
    return f"fc.task.{token(site)}.{run}.{step}"


def every_task(site: str) -> str:
    return f"fc.task.{token(site)}.>"


def upload_stream(site: str) -> str:
    return f"UP_{token(site)}"


def uploads(site: str) -> str:
    return f"fc.up.{token(site)}"


def reply(site: str, run: str, step: str) -> str:
    """Shaped like a blob's subject, so that one purge takes a reply and its blobs."""
    return f"{uploads(site)}.{run}.reply.0.{step}"


def journal(run: str, key: str) -> str:
    return f"fc.journal.{run}.{key}"


def broadcast(run: str) -> str:
    return f"fc.cast.{run}"


def kept(run: str) -> str:
    return f"fc.kept.{run}"


def run_request(run: str) -> str:
    return f"fc.run.{run}.request"


def run_status(run: str) -> str:
    return f"fc.run.{run}.status"


def site_status(site: str) -> str:
    return f"fc.status.{token(site)}"


def inbox(site: str) -> str:
    return f"_INBOX_{token(site)}"


def site_services(site: str) -> dict[str, bool]:
    """All that a site may publish to, and whether the answer is a stream of messages."""
    return {
        f"{uploads(site)}.>": False,
        site_status(site): False,
        f"$JS.API.DIRECT.GET.{BROADCAST}.>": False,
        f"$JS.API.CONSUMER.MSG.NEXT.{TASKS}.{token(site)}": True,
        f"$JS.ACK.{TASKS}.{token(site)}.>": False,
    }
