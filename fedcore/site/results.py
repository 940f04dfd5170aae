"""A site's own results of finished runs: its local report, and the pictures and names that its people release."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from fedcore.analyses.site_results import RESULTS, SITE_COPY, SiteCopy, picture_path
from fedcore.bus.codec import digest_of, pack
from fedcore.bus.jetstream import connect
from fedcore.bus.messages import MAX_RELEASED, Released, Verdict
from fedcore.bus.site_side import SiteSide
from fedcore.core.errors import InputError, suggestion
from fedcore.core.files import write_private
from fedcore.core.text import data_url
from fedcore.core.values import Json
from fedcore.runs.folder import checked_at_site, read_experiment, read_site_copy
from fedcore.site.audit_log import AppendOnlyLog, Release, audit_log
from fedcore.site.config import SiteFile
from fedcore.spec.sections import Section

MAX_NAME, MAX_BYTES = 200, 900_000


class Sent(Section):
    """The names and verdicts of one release, of which the audit log has only the digest."""

    format: Literal[1] = 1
    names: dict[str, str]
    verdicts: dict[str, Verdict]


class SiteResults(NamedTuple):
    folder: Path
    home: SiteCopy

    def picture(self, number: int) -> bytes:
        return checked_at_site(self.folder, self.home, picture_path(self.folder, number)).read_bytes()


def all_results(site: SiteFile) -> list[SiteResults]:
    """The results of every run that has finished here, the oldest first."""
    files = sorted((site.state / RESULTS).glob(f"*/{SITE_COPY}"), key=lambda path: path.stat().st_mtime)
    return [SiteResults(file.parent, read_site_copy(file.parent)) for file in files]


def results_of(site: SiteFile, name: str | None) -> SiteResults:
    """The results of the latest run that has this experiment name or run id."""
    if not (runs := all_results(site)):
        raise InputError("No run has finished at this site yet. Its results come with a run's last round.")
    if not (named := [kept for kept in runs if name in (None, kept.home.name, kept.home.run)]):
        advice = suggestion(name or "", (kept.home.name for kept in runs))
        raise InputError(f'No run called "{name}" has finished here. {advice}')
    return named[-1]


def write_page(site: SiteFile, kept: SiteResults, page: Path) -> None:
    from fedcore.report.page import templates

    write_private(page, templates().get_template("site.html.jinja").render(template_variables(site, kept)))


def template_variables(site: SiteFile, kept: SiteResults) -> Json:
    """What the templates of a site's own results show."""
    home = kept.home
    pictures = [
        dict(picture) | {"url": data_url("image/jpeg", kept.picture(picture.number))} for picture in home.pictures
    ]
    concepts = sorted(home.scores.concepts, key=lambda concept: -(concept.effect or 0))
    return {
        "site": site.name,
        "home": home,
        "pooled": home.scores.as_written(),
        "concepts": concepts,
        "pictures": pictures,
    }


def chosen(kept: SiteResults, names: list[str], numbers: list[int], judged: Sequence[str] = ()) -> Released:
    """The message to release.

    `names` are CONCEPT=NAME, `numbers` are those under the local report's pictures, and `judged` are CUE=VERDICT.
    """
    ids, given = [concept.id for concept in kept.home.scores.concepts], {}
    for pair in names:
        if not (concept := next((one for one in ids if pair.startswith(f"{one}=")), None)):
            advice = suggestion(pair.partition("=")[0], ids) if ids else "The run found no concepts."
            raise InputError(f"--name cannot be {pair!r:.80}. Write CONCEPT=NAME, with a concept of the run. {advice}")
        given[concept] = pair.removeprefix(f"{concept}=").strip()
        if len(given[concept]) > MAX_NAME or not given[concept].isprintable():
            raise InputError(f"A name is one line of up to {MAX_NAME} characters. Give another.")
    concept_of = {picture.number: picture.concept for picture in kept.home.pictures if picture.concept}
    if unknown := [number for number in numbers if number not in concept_of]:
        raise InputError(f'No concept has a picture {unknown[0]}. "fedcore site report" shows their numbers.')
    if not (given or numbers or judged):
        raise InputError("Say what to release, with --name CONCEPT=NAME, --picture NUMBER or --judge ID=VERDICT.")
    pictures = [(concept_of[n], kept.picture(n)) for n in dict.fromkeys(numbers)]
    if len(pictures) > MAX_RELEASED or sum(len(content) for _, content in pictures) > MAX_BYTES:
        raise InputError("That is more than one message holds. Release the pictures in several goes.")
    return Released(names=given, pictures=pictures, verdicts=dict(_verdict(kept, pair) for pair in judged) or None)


def _verdict(kept: SiteResults, pair: str) -> tuple[str, Any]:
    (cue, _, verdict), cues = pair.partition("="), [one.id for one in kept.home.cues if one.is_confirmed]
    if cue not in cues:
        raise InputError(f'The run confirmed no cue "{cue:.40}". {suggestion(cue, cues) if cues else ""}'.strip())
    if verdict not in get_args(Verdict):
        raise InputError(f'A verdict cannot be "{verdict:.40}". {suggestion(verdict, get_args(Verdict))}')
    return cue, verdict


async def release(site: SiteFile, kept: SiteResults, released: Released) -> None:
    """Sends pictures, names and verdicts to the hub. Like a reply, they are in the audit log before they leave."""
    async with connect(site.login(), site.name, retry_forever=False) as link:
        line = Release(
            time=datetime.now(UTC).replace(microsecond=0),
            experiment=kept.home.name,
            run=kept.home.run,
            step="released",
            dataset=read_experiment(kept.folder).spec.dataset,
            kind="thumbnails" if released.pictures else "names",
            task="fedcore site release",
            bytes=len(content := pack(released)),
            digest=digest_of(content),
        )
        audit_log(site.state).append(line)
        await SiteSide(link, site.name).release(kept.home.run, content)
    _sent(kept).append(Sent(names=released.names, verdicts=released.verdicts or {}))


def sent_so_far(kept: SiteResults) -> Sent:
    """The latest name and verdict that this site has released for each concept and cue."""
    lines = list(_sent(kept))
    return Sent(
        names={concept: name for line in lines for concept, name in line.names.items()},
        verdicts={cue: verdict for line in lines for cue, verdict in line.verdicts.items()},
    )


def _sent(kept: SiteResults) -> AppendOnlyLog[Sent]:
    return AppendOnlyLog(Sent, kept.folder / "released.jsonl")
