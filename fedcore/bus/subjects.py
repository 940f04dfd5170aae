"""Every subject and stream. docs/explanation/architecture.md says who may use which.

A run's id is hexadecimal, and a step's key is tokens joined by dots, so keys nest as subjects do. A site's name is
its owner's text, and only ever appears escaped.
"""

import re

TASKS, BROADCAST, NOTICES = "TASKS", "BROADCAST", "NOTICES"
JOURNAL, KEPT, REQUESTS, STATUSES = "JOURNAL", "KEPT", "REQUESTS", "STATUSES"
SITES, EVENTS = "SITES", "EVENTS"
HUB_STREAMS = {
    TASKS: "fc.task.>",
    BROADCAST: "fc.cast.>",
    NOTICES: "fc.notice.*",
    JOURNAL: "fc.journal.>",
    KEPT: "fc.kept.>",
    EVENTS: "fc.event.>",
    STATUSES: "fc.run.*",
    SITES: "fc.sites.>",
    REQUESTS: "fc.request.*",  # last, so that a hub that takes requests is ready for the rest
}
EVERY_STATUS = "fc.status.*"
EVERY_MEMBER, EVERY_NODE = "fc.sites.member.*", "fc.sites.door.*"
EVERY_REGISTER_ENTRY = "fc.sites.*.*"  # members, broker nodes and each run's participants
OWNERS_ASSIGNED = "fc.sites.owner.state.assigned"  # present once the runs of fedcore 0.1 have their owners
EVERY_GATEWAY_CALL = "fc.gateway.*.*.*"
EVERY_REQUEST = HUB_STREAMS[REQUESTS]
PROBE, PROBE_SIZE = "fc.run.probe", 4096

_RUN, _SCOPE = r"(?P<run>[0-9a-f]+)", r"(?P<scope>[\w-]+(\.[\w-]+){0,20})"
_TASK = re.compile(rf"fc\.task\.[^.]+\.{_RUN}\.{_SCOPE}")
_BLOB = re.compile(rf"(?P<prefix>fc\.(cast|kept|up\.[\w-]+)\.{_RUN})\.[^.]+\.[^.]+\.{_SCOPE}")


def token(site: str) -> str:
    """Escapes a name for use in a subject, a stream's name and a path, even where the file system ignores case."""
    return re.sub(rb"[^a-z0-9-]", lambda found: b"_%02x" % found[0][0], site.encode()).decode()


def is_site_name(name: str) -> bool:
    return bool(name.strip()) and name.isprintable() and len(token(name)) <= 200


def site_of(escaped: str) -> str:
    """Reverses `token`."""
    plain = re.sub(rb"_([0-9a-f]{2})", lambda found: bytes([int(found[1], 16)]), escaped.encode())
    return plain.decode(errors="replace")


def owner(subject: str) -> tuple[str, str, str] | None:
    """Returns the run and the step of a task or a chunk, and a filter for all that the step has in that stream."""
    if found := _TASK.fullmatch(subject):
        return found["run"], found["scope"], tasks_of(found["run"], found["scope"])
    if found := _BLOB.fullmatch(subject):
        return found["run"], found["scope"], f"{found['prefix']}.*.*.{found['scope']}"
    return None


def tasks_of(run: str, step: str) -> str:
    return f"fc.task.*.{run}.{step}"


def task(site: str, run: str, step: str) -> str:
    return f"fc.task.{token(site)}.{run}.{step}"


def every_task(site: str) -> str:
    return f"fc.task.{token(site)}.>"


def upload_stream(site: str) -> str:
    return f"UP_{token(site)}"


def uploader(stream: str) -> str | None:
    """Returns the site that owns an upload stream, or None for any other stream."""
    return site_of(stream.removeprefix("UP_")) if stream.startswith("UP_") else None


def uploads(site: str) -> str:
    return f"fc.up.{token(site)}"


def reply(site: str, run: str, step: str) -> str:
    """The subject of a reply. It is shaped like a blob's, so that one purge removes a reply and its blobs."""
    return f"{uploads(site)}.{run}.reply.0.{step}"


def journal(run: str, key: str) -> str:
    return f"fc.journal.{run}.{key}"


def event(run: str, key: str) -> str:
    return f"fc.event.{run}.{key}"


def broadcast(run: str) -> str:
    return f"fc.cast.{run}"


def kept(run: str) -> str:
    return f"fc.kept.{run}"


def notice(run: str) -> str:
    return f"fc.notice.{run}"


def proposal(run: str) -> str:
    return f"fc.notice.{run}-proposal"


def released(site: str, run: str) -> str:
    """The subject of a site's releases. It is not shaped like a blob's, so that it outlasts the run."""
    return f"{uploads(site)}.released.{run}"


def request(name: str) -> str:
    return f"fc.request.{token(name)}"


def run_status(run: str) -> str:
    return f"fc.run.{run}"


def site_status(site: str) -> str:
    return f"fc.status.{token(site)}"


def member(name: str, role: str = "site") -> str:
    """The subject of a register entry. A submitter's begins with two underscores, as no site's token does."""
    return f"fc.sites.member.{'' if role == 'site' else '__'}{token(name)}"


def broker_node(node: str) -> str:
    return f"fc.sites.door.{token(node)}"


def inbox(site: str) -> str:
    return f"_INBOX_{token(site)}"


def participants(run: str) -> str:
    return f"fc.sites.run.{run}"


def ended(site: str, run: str) -> str:
    """The subject that marks a run as ended, for a site that may no longer read the run's own notice."""
    return f"fc.sites.ended.{token(site)}.{run}"


def ownership(run: str) -> str:
    return f"fc.sites.owner.run.{run}"


def draft(key: str, run: str) -> str:
    return f"fc.sites.owner.draft.{key}.{run}"


def gateway(name: str, key: str, access: str) -> str:
    """The subject of a submitter's calls in the hub's account. The broker adds the name and key, not the caller."""
    return f"fc.gateway.{token(name)}.{key}.{access}"


def own_gateway(access: str) -> str:
    """The subject to which a submitter sends calls, within their own account."""
    return f"fc.gateway.{access}"


def direct_get(stream: str, subject: str) -> str:
    return f"$JS.API.DIRECT.GET.{stream}.{subject}"


def site_services(site: str) -> dict[str, bool]:
    """The subjects that a site may always publish to, each with whether its response is a stream of messages."""
    return {
        f"{uploads(site)}.>": False,
        site_status(site): False,
        direct_get(SITES, ended(site, "*")): False,
        f"$JS.API.CONSUMER.MSG.NEXT.{TASKS}.{token(site)}": True,
        f"$JS.ACK.{TASKS}.{token(site)}.>": False,
        f"$JS.ACK._.*.{TASKS}.{token(site)}.>": False,  # on a server with js_ack_fc_v2
    }
