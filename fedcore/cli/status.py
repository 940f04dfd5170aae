"""What `fedcore status` prints."""

from fedcore.bus.ownership import Ownership
from fedcore.bus.signing import fingerprint_of
from fedcore.cli.common import aligned, err, out
from fedcore.hub.client import RunView


def print_table(views: list[RunView]) -> None:
    if not views:
        err('The hub has no runs. "fedcore submit EXPERIMENT.yaml" starts one.')
        return
    rows = [(view.requested.request.name, view.state, _stage(view)) for view in views]
    header, *lines = aligned([("NAME", "STATE", "STAGE"), *rows])
    out(header)
    for line, view in zip(lines, views, strict=True):
        out(line)
        for remark in view.message.splitlines() if view.message else view.status.troubles:
            out(f"  {remark}")


def print_headline(view: RunView) -> None:
    out(", ".join(filter(None, [f"{view.requested.request.name}: {view.state}", _stage(view)])))
    if view.message:
        out(view.message)


def print_one(view: RunView) -> None:
    print_headline(view)
    status = view.status
    if status.news:
        out(status.news)
    if signature := view.requested.request.signature:
        out(f"Submitted by: {signature.name}")
    if status.holder:
        out(f"Coordinator: {status.holder.name}")
    for site, words in status.sites.items():
        version = f" ({status.versions.get(site)})" if status.versions else ""
        out(f"  {site:{max(map(len, status.sites))}}  {words}{version}")


def print_ownership(ownership: Ownership) -> None:
    """Names are listed with their keys' fingerprints, as a name that was revoked and added again has another key."""
    people = [(ownership.owner, "Submitted it")] if ownership.owner else []
    people += [(one, "Reads" if one.is_read_only else "Reads and steers") for one in ownership.shared_with]
    if not people:
        out("Only the hub's administrator has this run.")
        return
    rows = [(person.name, fingerprint_of(person.key), rights) for person, rights in people]
    out("\n".join(aligned([("NAME", "KEY", "RIGHTS"), *rows])))


def _stage(view: RunView) -> str:
    status = view.status
    if view.has_ended or view.state == "Pending":
        return ""
    so_far = f"{status.done} of {status.total}" if status.total > 1 else f"{status.progress:.0%}"
    return f"{status.stage} ({so_far})"
