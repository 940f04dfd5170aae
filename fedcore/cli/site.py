"""The commands that a site's administrator runs at the site: audit, run, check, approve, report, review, release."""

import os
import shlex
import sys
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.common import AsJson, aligned, err, out, print_json, stoppable
from fedcore.core.errors import FedcoreError, InputError, listing, suggestion

if TYPE_CHECKING:
    from fedcore.site.approval import Decision
    from fedcore.site.audit_log import Release
    from fedcore.site.config import SiteFile
    from fedcore.site.policy import Policy
    from fedcore.spec.privacy import Consent

File = Annotated[Path, typer.Argument(metavar="site.yaml")]
Which = Annotated[str | None, typer.Argument(metavar="[NAME]", help="An experiment's name, or a run's id.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
commands = typer.Typer()
LISTED = 10  # doubtful labels in the terminal


@commands.command()
def audit(
    place: Annotated[Path, typer.Argument(metavar="PATH", help="The site.yaml, or the folder with audit.jsonl.")],
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="Only this experiment's.")] = None,
    every: Annotated[bool, typer.Option("--all", help="A line for each reply, in place of totals.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what has left a site: when, to which experiment, of what kind, how large, and with what digest."""
    from fedcore.site.audit_log import audit_log
    from fedcore.site.budget import Budget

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
        for dataset, epsilon in Budget(records, policy).epsilons().items():
            budget = f" of {policy.epsilon:g}" if policy.epsilon else ""
            out(f"Spent on {dataset}, over all runs: ε = {epsilon:,.2f}{budget} at δ = {policy.delta:g}")


@commands.command()
def run(file: File) -> None:
    """Answer the hub's tasks until stopped. The site only dials out."""
    from fedcore.core.files import held
    from fedcore.local.cores import thread_limits, usable_cores

    site = load_site(file)
    err(f"{site.name} works for the hub at {site.login().url}. Its log follows.")
    site.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with held(site.state) as lock:
        os.set_inheritable(lock, True)
        command = [sys.executable, "-P", "-m", "fedcore_services.worker.main", str(file.absolute())]
        os.execve(sys.executable, command, os.environ | thread_limits(usable_cores()))


@commands.command()
def check(
    file: File,
    experiment: Annotated[
        Path | None, typer.Argument(metavar="[EXPERIMENT.yaml]", help="Also check its needs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Test the connection, credentials, data, models, device, disk and policy, and say how to mend what fails."""
    from fedcore.local.code_files import with_code_pinned
    from fedcore.local.progress import ProgressLine
    from fedcore.site.preflight import check_site
    from fedcore.spec.loading import load_experiment

    site = load_site(file)
    spec = with_code_pinned(load_experiment(experiment), experiment.parent, allows=False).spec if experiment else None
    with stoppable("Stopped."), ProgressLine() as line:
        found = list(check_site(site, spec, line.progress_of("Reading the data")))
    if as_json:
        print_json([one._asdict() for one in found])
    for one in [] if as_json else found:
        out(f"{'ok' if one.ok else 'FAILED':8}{one.check:13}{one.message}")
    if failed := sum(not one.ok for one in found):
        raise FedcoreError(f"{failed} of {len(found)} checks failed.")


@commands.command()
def approve(
    file: File,
    name: Which = None,
    refuse: Annotated[bool, typer.Option("--refuse", help="Turn it down, or take an approval back.")] = False,
    consents: Annotated[
        list[str] | None,
        typer.Option("--consent", metavar="updates|gradients", help="Also let these leave in this run. Repeat it."),
    ] = None,
    yes: Yes = False,
) -> None:
    """Show who submitted a run and what it would release, and let it go ahead. Without a name, list the runs."""
    from fedcore.local.progress import ProgressLine
    from fedcore.site.approval import Approvals, account
    from fedcore.site.run_description import described, submitter_of

    given = _consents(consents or [], is_approval=name is not None and not refuse)
    approvals = Approvals((site := load_site(file)).state)
    proposals = approvals.proposals()
    if not proposals:
        advice = "" if site.policy.approval else ' Its policy has "approval: false", so none will wait.'
        if name is None:
            return err(f"No run has been put to this site.{advice}")
        raise InputError(f'No run has been put to this site, so none is called "{name}".{advice}')
    if name is None:
        for one in proposals:
            out(_one_line(f"{one.run}  {one.name}: {_state(approvals.decision(one.run))}. From {submitter_of(one)}."))
        return None
    if not (named := [one for one in proposals if name in (one.name, one.run)]):
        advice = suggestion(name, (one.name for one in proposals))
        raise InputError(f'No run called "{name}" has been put to this site. {advice}')
    if len(waiting := [one for one in named if not approvals.decision(one.run)]) > 1:
        ids = ", ".join(one.run for one in waiting)
        raise InputError(f'Several runs called "{name}" are waiting. Give the id of one: {ids}')
    proposal = (waiting or named)[-1]
    with stoppable("Stopped."):
        if not refuse:
            with ProgressLine() as line:
                lines = list(described(site, proposal, given, line.progress_of("Reading the data")))
            _show(lines)
        _confirm(f"{'Refuse' if refuse else 'Approve'} it?", yes)
    approvals.decide(proposal.run, proposal.name, not refuse, account(), given)
    return out(_one_line(f"{proposal.name}: {'Refused' if refuse else 'Approved'}"))


@commands.command()
def report(
    file: File,
    name: Which = None,
    page: Annotated[Path, typer.Option("--out", metavar="FILE")] = Path("site-report.html"),
) -> None:
    """Show a finished run's scores beside this site's own galleries and heatmaps. By default, the latest run's."""
    from fedcore.site import results

    _check_is_page(page)
    results.write_page(site := load_site(file), kept := results.results_of(site, name), page)
    out(str(page))
    models = f"FEDCORE_MODELS={shlex.quote(str(site.models))} " if site.models else ""
    err(f"To explain one image here: {models}fedcore explain {shlex.quote(str(kept.folder))} IMAGE --out case.html")


@commands.command()
def review(
    file: File,
    name: Which = None,
    accept: Annotated[list[int] | None, typer.Option(metavar="NUMBER", help="Give it the suggested class.")] = None,
    correct: Annotated[list[str] | None, typer.Option(metavar="NUMBER=CLASS", help="Give it that class.")] = None,
    keep: Annotated[list[int] | None, typer.Option(metavar="NUMBER", help="Its label is right.")] = None,
    leave_out: Annotated[list[int] | None, typer.Option(metavar="NUMBER", help="Use it in no later run.")] = None,
    influence: Annotated[
        Path | None, typer.Option(metavar="IMAGE", help="Show the training examples that did most for its prediction.")
    ] = None,
    page: Annotated[Path, typer.Option("--out", metavar="FILE")] = Path("site-review.html"),
) -> None:
    """Show this site's examples whose labels are most in doubt, or record decisions on them. Repeat any decision."""
    from fedcore.local.progress import ProgressLine
    from fedcore.site import review as reviews
    from fedcore.site.results import results_of

    _check_is_page(page)
    marks = reviews.Marks(accept or [], correct or [], keep or [], leave_out or [])
    settings, kept = (site := load_site(file)).settings(), results_of(site, name)
    if any(marks) and (influence or name is None):
        raise InputError("Decisions go with the name of the run whose list they are on, and without --influence.")
    if any(marks):
        return out(f"Recorded in {reviews.record(settings, kept, marks)}. This site's next run uses it.")
    if influence:
        site.use_its_models()
        with stoppable("Stopped."), ProgressLine() as line:
            reviews.write_influences(settings, kept, influence, page, line.progress_of("Reading"))
        return out(str(page))
    found, table = reviews.review_of(settings, kept), page.with_suffix(".csv")
    found.write_table(table)
    found.write_page(page, site.name, table.name, shlex.join(["fedcore", "site", "review", str(file), kept.home.run]))
    rows = [[str(n), d.label, d.suggested, f"{d.score:.2f}", d.file] for n, d in enumerate(found.doubts[:LISTED], 1)]
    out(f"{len(found.doubts):,} of {found.examples:,} labels are in doubt.")
    for row in aligned([["NUMBER", "LABEL", "LOOKS LIKE", "SCORE", "FILE"], *rows]) if rows else ():
        out(_one_line(row))
    return out(f"Pictures: {page}\nTable:    {table}")


@commands.command()
def release(
    file: File,
    name: Annotated[str, typer.Argument(metavar="NAME", help="An experiment's name, or a run's id.")],
    names: Annotated[list[str] | None, typer.Option("--name", metavar="CONCEPT=NAME", help="Repeat it.")] = None,
    pictures: Annotated[list[int] | None, typer.Option("--picture", metavar="NUMBER", help="Repeat it.")] = None,
    judged: Annotated[
        list[str] | None, typer.Option("--judge", metavar="ID=VERDICT", help="A cue is an artefact, real or unsure.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Send the hub your names for concepts, your verdicts on shortcuts, and thumbnails from the site's report."""
    from fedcore.core.aio import run_sync
    from fedcore.site import results

    kept = results.results_of(site := load_site(file), name)
    released = results.chosen(kept, names or [], pictures or [], judged or [])
    files = {picture.number: picture.file for picture in kept.home.pictures}
    _show(("Verdict", f"{cue}: {verdict}") for cue, verdict in (released.verdicts or {}).items())
    _show(("Name", f"{concept}: {given or '(none)'}") for concept, given in released.names.items())
    _show(("Picture", f"{number}, a part of {files[number]}") for number in dict.fromkeys(pictures or []))
    with stoppable("Stopped."):
        _confirm("Send these? They cannot be called back.", yes)
        run_sync(results.release(site, kept, released))
    out(f'Released. They are in the report once "fedcore pull {kept.home.name}" is given again.')


def _check_is_page(page: Path) -> None:
    if page.suffix.lower() != ".html":
        raise InputError(f"--out cannot be {page}. Give a name that ends in .html.")


def load_site(file: Path) -> "SiteFile":
    from fedcore.site.config import SUFFIXES, SiteFile

    if file.suffix.lower() not in SUFFIXES:
        raise InputError(f'{file} is not a site.yaml. "fedcore site add" writes one at the hub.')
    return SiteFile.load(file)


def _consents(words: list[str], is_approval: bool) -> list["Consent"]:
    from fedcore.protocol.disclosures import CONSENTED_TO

    if words and not is_approval:
        raise InputError("--consent goes with the approval of one run. Name the run, and leave out --refuse.")
    if unknown := [word for word in words if word not in CONSENTED_TO]:
        raise InputError(f'--consent cannot be "{unknown[0]}". Give --consent updates, --consent gradients, or both.')
    return [consent for consent in CONSENTED_TO if consent in words]


def _state(decision: "Decision | None") -> str:
    if decision is None:
        return "Waiting"
    consents = f", with consent to {' and '.join(decision.consents)}" if decision.consents else ""
    return f"{'Approved' if decision.is_approved else 'Refused'} by {decision.by}, {decision.time:%Y-%m-%d}{consents}"


def _show(lines: Iterable[tuple[str, str]]) -> None:
    for title, text in lines:
        out(f"{title:17}{_one_line(text)}")


def _one_line(text: str) -> str:
    """Removes newlines, so that the hub's text cannot pass for a line of fedcore's."""
    return text.replace("\n", " ")


def _confirm(question: str, is_given: bool) -> None:
    if not (is_given or sys.stdin.isatty()):
        raise InputError("Nothing was done, as nobody is there to ask. To go ahead, add --yes.")
    if not (is_given or typer.confirm(question, err=True)):
        raise FedcoreError("Nothing was done.")


def _records_at(place: Path) -> tuple[Path, "Policy"]:
    """The folder of a site's records and its policy, from a site.yaml, a worker's settings or the folder itself."""
    from fedcore.site.audit_log import FILE
    from fedcore.site.config import SUFFIXES, SiteFile, WorkerSettings
    from fedcore.site.policy import Policy

    if place.suffix.lower() in SUFFIXES:
        return (site := SiteFile.load(place)).state, site.policy
    if place.is_file() and place.name != FILE:
        sites = [hosted.site for hosted in WorkerSettings.read(place).sites]
        if len(sites) != 1:
            folders = listing(str(site.records_folder) for site in sites)
            raise InputError(f"{place} is for {len(sites)} sites. Give the folder of one: {folders}")
        return sites[0].records_folder, sites[0].policy
    if not ((folder := place.parent if place.name == FILE else place) / FILE).is_file():
        logs = (log for deep in ("*", "sites/*", "private/sites/*") for log in place.glob(f"{deep}/{FILE}"))
        if below := listing(sorted(str(log.parent) for log in logs)):
            raise InputError(f"{place} has no {FILE}. Give one site's folder: {below}")
        raise InputError(f"{place} has no {FILE}. Give the worker's settings file, or its state folder.")
    return folder, Policy()


def _each(releases: list["Release"]) -> list[list[str]]:
    return [["TIME (UTC)", "EXPERIMENT", "KIND", "PROTECTION", "BYTES", "DIGEST", "STEP"]] + [
        [
            *(_time(one.time), one.experiment or one.run, one.kind, one.protection or "-"),
            *(f"{one.bytes:,}", one.digest[:16], f"{one.step}  {one.message or ''}"),
        ]
        for one in releases
    ]


def _totals(releases: list["Release"]) -> list[list[str]]:
    from fedcore.site.audit_log import totals_of

    return [["EXPERIMENT", "KIND", "PROTECTION", "REPLIES", "BYTES", "LAST (UTC)"]] + [
        [one.experiment, one.kind, one.protection or "-", f"{one.replies:,}", f"{one.bytes:,}", _time(one.last)]
        for one in totals_of(releases)
    ]


def _time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"
