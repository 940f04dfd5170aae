"""The command that shows a site's owner what has left it."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.options import AsJson
from fedcore.cli.printing import aligned, err, out, print_json
from fedcore.errors import InputError, listing, suggestion

if TYPE_CHECKING:
    from fedcore.federation.audit import Release
    from fedcore.federation.policy import Policy


def audit(
    place: Annotated[Path, typer.Argument(metavar="PATH", help="The site.yaml, or the folder with audit.jsonl.")],
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="Only this experiment's.")] = None,
    every: Annotated[bool, typer.Option("--all", help="A line for each reply, in place of totals.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what has left a site: when, to which experiment, of what kind, how large, and with what digest."""
    from fedcore.federation.allowances import Allowances
    from fedcore.federation.audit import audit_log

    records, policy = _records_at(place)
    releases = list(audit_log(records))
    if experiment is not None and experiment not in (names := sorted({one.experiment for one in releases})):
        advice = suggestion(experiment, names) if names else ""
        raise InputError(f'Nothing has left for an experiment called "{experiment}". {advice}'.strip())
    releases = [one for one in releases if experiment in (None, one.experiment)]
    if as_json:
        print_json([one.model_dump(mode="json", exclude={"format"}) for one in releases])
    elif not releases:
        err("Nothing has left this site.")
    else:
        out("\n".join(aligned(_each(releases) if every else _totals(releases))))
        for dataset, epsilon in Allowances(records, policy).epsilons().items():
            budget = f" of {policy.epsilon:g}" if policy.epsilon else ""
            out(f"Spent on {dataset}, over all runs: ε = {epsilon:,.2f}{budget} at δ = {policy.delta:g}")


def _records_at(place: Path) -> tuple[Path, "Policy"]:
    from fedcore.federation.audit import FILE
    from fedcore.federation.policy import Policy
    from fedcore.federation.settings import WorkerSettings
    from fedcore.site.file import SUFFIXES, SiteFile

    if place.suffix.lower() in SUFFIXES:
        return (site := SiteFile.load(place)).state, site.policy
    if place.is_file() and place.name != FILE:
        sites = [hosted.site for hosted in WorkerSettings.read(place).sites]
        if len(sites) != 1:
            folders = listing(str(site.records_folder) for site in sites)
            raise InputError(f"{place} is for {len(sites)} sites. Give the folder of one: {folders}")
        return sites[0].records_folder, sites[0].policy
    if not ((folder := place.parent if place.name == FILE else place) / FILE).is_file():
        below = listing(
            sorted(
                str(log.parent) for deep in ("*", "sites/*", "private/sites/*") for log in place.glob(f"{deep}/{FILE}")
            )
        )
        advice = (
            f"Give one site's folder: {below}" if below else "Give the worker's settings file, or its state folder."
        )
        raise InputError(f"{place} has no {FILE}. {advice}")
    return folder, Policy()


def _each(releases: list["Release"]) -> list[list[str]]:
    return [["TIME (UTC)", "EXPERIMENT", "KIND", "PROTECTION", "BYTES", "DIGEST", "STEP"]] + [
        [_time(one), *_about(one), f"{one.bytes:,}", one.digest[:16], f"{one.step}  {one.message or ''}"]
        for one in releases
    ]


def _totals(releases: list["Release"]) -> list[list[str]]:
    replies, sizes, last = Counter[tuple[str, ...]](), Counter[tuple[str, ...]](), {}
    for one in releases:
        replies[key := _about(one)] += 1
        sizes[key] += one.bytes
        last[key] = _time(one)
    rows = [[*key, f"{replies[key]:,}", f"{sizes[key]:,}", last[key]] for key in replies]
    return [["EXPERIMENT", "KIND", "PROTECTION", "REPLIES", "BYTES", "LAST (UTC)"], *rows]


def _about(one: "Release") -> tuple[str, ...]:
    protection = ["masked"] * one.masked + [f"{one.noise} noise"] * bool(one.noise)
    return one.experiment or one.run, one.kind, ", ".join(protection) or "-"


def _time(one: "Release") -> str:
    return f"{one.time:%Y-%m-%d %H:%M:%S}"
