"""The pages of `fedcore site console`. They read and write the site's own records, as its commands do.

Nothing leaves the site from here but what someone releases, and that is in the audit log first.
"""

import asyncio
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from aiohttp import web

from fedcore.analyses.label_errors.review import Review
from fedcore.bus.messages import Proposal
from fedcore.console.gate import Gate
from fedcore.console.link import Link
from fedcore.console.server import VISITOR, NotAllowedError, NotFoundError, application, page, paged, see
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.text import data_url
from fedcore.data.corrections import LEAVE_OUT
from fedcore.models.inputs import Input, read_inputs
from fedcore.protocol.disclosures import CONSENTED_TO, DISCLOSURES
from fedcore.runs.case_report import template_variables
from fedcore.runs.folder import read_experiment, read_model
from fedcore.runs.inference import explanations
from fedcore.site import results, review
from fedcore.site.approval import Approvals, account
from fedcore.site.audit_log import audit_log, totals_of
from fedcore.site.budget import Budget
from fedcore.site.config import SiteFile
from fedcore.site.run_description import consents_used, described, submitter_of

MAX_BYTES = 2**28  # of an image or a volume
RUNS_SHOWN, REPLIES_SHOWN, LABELS_SHOWN = 25, 50, 24


def console_for(site: SiteFile, gate: Gate) -> web.Application:
    pages = Pages(site)
    routes = [
        web.get("/", pages.index),
        web.get("/audit", pages.audit),
        web.get("/runs/{run}", pages.proposal),
        web.post("/runs/{run}", pages.decide),
        web.get("/results/{run}", pages.figures),
        web.get("/results/{run}/{part:concepts|shortcuts}", pages.pictures),
        web.post("/results/{run}/{part:concepts|shortcuts}", pages.release),
        web.get("/results/{run}/labels", pages.labels),
        web.post("/results/{run}/labels", pages.correct),
        web.get("/results/{run}/explain", pages.explain),
        web.post("/results/{run}/explain", pages.explain),
    ]
    return application(
        gate, routes, {"heading": site.name, "menu": {"Runs": "/", "What has left": "/audit"}}, MAX_BYTES
    )


class Pages:
    def __init__(self, site: SiteFile) -> None:
        self._site, self._settings, self._approvals = site, site.settings(), Approvals(site.state)
        self._link, self._explaining = Link(site.login(), site.name), asyncio.Lock()

    async def index(self, request: web.Request) -> web.Response:
        def read() -> dict[str, Any]:
            runs = [(one, self._approvals.decision(one.run)) for one in reversed(self._approvals.proposals())]
            return {
                "waiting": [one for one, decision in runs if decision is None],
                "decided": paged(request, [(one, decision) for one, decision in runs if decision], RUNS_SHOWN),
                "finished": [kept.home for kept in reversed(results.all_results(self._site))],
            }

        found, trouble = await asyncio.gather(asyncio.to_thread(read), self._trouble())
        return page(request, "site_runs", **found, trouble=trouble, policy=self._site.policy, submitter_of=submitter_of)

    async def proposal(self, request: web.Request) -> web.Response:
        decision = self._approvals.decision((proposal := self._proposal(request)).run)
        given = decision.consents if decision else []
        lines = described(self._site, proposal, given, lambda *_: None, consent_by="your consent below")
        open_to = [one for one in consents_used(proposal) if one not in self._site.policy.consent]
        return page(
            request,
            "site_proposal",
            proposal=proposal,
            decision=decision,
            lines=await asyncio.to_thread(lambda: list(lines)),
            consents={one: CONSENTED_TO[one] for one in open_to},
        )

    async def decide(self, request: web.Request) -> web.Response:
        proposal, form, visitor = self._proposal(request), await request.post(), request[VISITOR]
        if not visitor.is_administrator:
            raise NotAllowedError("Only the site's administrators decide on a run.")
        if form.get("decision") not in ("approve", "refuse"):
            raise InputError("A run can be approved or refused.")
        consents = [one for one in CONSENTED_TO if one in form.getall("consent", [])]
        by = visitor.name or f"{account()}, in the console"
        self._approvals.decide(proposal.run, proposal.name, form["decision"] == "approve", by, consents)
        return see(f"/runs/{proposal.run}")

    async def audit(self, request: web.Request) -> web.Response:
        def read() -> dict[str, Any]:
            sent = list(audit_log(self._site.state))
            chosen = [one for one in sent if request.query.get("experiment", "") in ("", one.experiment)]
            return {
                "experiments": sorted({one.experiment for one in sent}),
                "totals": totals_of(chosen),
                "shown": paged(request, chosen[::-1], REPLIES_SHOWN),
                "spent": Budget(self._site.state, self._site.policy).epsilons(),
            }

        about = {"policy": self._site.policy, "chosen": request.query.get("experiment", ""), "kinds": DISCLOSURES}
        return page(request, "site_audit", **await asyncio.to_thread(read), **about)

    async def figures(self, request: web.Request) -> web.Response:
        return page(request, "site_figures", **results.template_variables(self._site, self._results(request)))

    async def pictures(self, request: web.Request) -> web.Response:
        kept = self._results(request)
        shown = results.template_variables(self._site, kept) | {"sent": results.sent_so_far(kept)}
        return page(request, f"site_{request.match_info['part']}", **shown, trouble=await self._trouble())

    async def release(self, request: web.Request) -> web.Response:
        kept, form = self._results(request), await request.post()
        about, numbers = _text(form, "about"), [_number(one) for one in form.getall("picture", [])]
        if numbers and not request[VISITOR].is_administrator:
            raise NotAllowedError("Only the site's administrators release pictures.")
        names, judged = ([f"{about}={_text(form, key)}"] * (key in form) for key in ("name", "verdict"))
        released = results.chosen(kept, names, numbers, judged)
        if trouble := await self._trouble():
            raise FedcoreError(f"Nothing was sent. {trouble}")
        await results.release(self._site, kept, released)
        return see(str(request.rel_url.with_query(None).with_fragment(_text(form, "anchor"))))

    async def labels(self, request: web.Request) -> web.Response:
        found = Review.load(self._settings.records_folder, (kept := self._results(request)).home.run)
        shown = paged(request, list(enumerate(found.doubts if found else [], 1)), LABELS_SHOWN)
        return page(
            request,
            "site_labels",
            home=kept.home,
            review=found,
            shown=shown,
            decided=review.decided_so_far(self._settings, kept),
            picture_url=lambda jpeg: data_url("image/jpeg", jpeg),
            leave_out=LEAVE_OUT,
        )

    async def correct(self, request: web.Request) -> web.Response:
        kept, form = self._results(request), await request.post()
        number, decision = _number(form.get("number")), _text(form, "decision")
        chosen = {one: [number] * (decision == one) for one in ("accept", "keep", "leave out")}
        corrected = [f"{number}={_text(form, 'class')}"] * (decision == "correct")
        if not any(marks := review.Marks(chosen["accept"], corrected, chosen["keep"], chosen["leave out"])):
            raise InputError("A label can be accepted, corrected, kept or left out.")
        await asyncio.to_thread(review.record, self._settings, kept, marks)
        return see(str(request.rel_url.without_query_params("token").with_fragment(f"doubt-{number}")))

    async def explain(self, request: web.Request) -> web.Response:
        spec = read_experiment((kept := self._results(request)).folder).spec
        card = (await asyncio.to_thread(read_model, kept.folder)).card
        shown: dict[str, Any] = {"cases": [], "warnings": []}
        if request.method == "POST":
            async with self._explaining:
                shown = await asyncio.to_thread(self._explained, kept.folder, await request.post())
        return page(request, "site_explain", home=kept.home, card=card, has_concepts=bool(spec.concepts), **shown)

    def _explained(self, folder: Path, form: Mapping[str, Any]) -> dict[str, Any]:
        """Explains an uploaded file, which is deleted once it has been read."""
        model, warnings, upload = read_model(folder), list[str](), form.get("file")
        if not isinstance(upload, web.FileField):
            raise InputError("Choose a file to have explained.")

        def refuse(_: str, reason: str) -> NoReturn:
            raise InputError(f"Cannot use {upload.filename}: {reason}.")

        with TemporaryDirectory() as place:  # the readers tell a format by its suffix
            suffix = re.search(r"(\.[a-zA-Z0-9]{1,5}(\.gz)?)?$", upload.filename)
            with (path := Path(place, f"input{suffix[0] if suffix else ''}")).open("wb") as file:
                shutil.copyfileobj(upload.file, file)
            first: Input | None = next(read_inputs(model.card, [str(path)], refuse), None)
        if first is None:
            refuse("", "it holds nothing")
        (found,) = explanations(folder, model, [first], None, warnings.append, concepts="concepts" in form, sites=False)
        return template_variables(folder, [(first, replace(found, input=upload.filename))]) | {"warnings": warnings}

    async def _trouble(self) -> str | None:
        try:
            async with self._link.up() as js:
                await js.connection.ping()
        except (FedcoreError, OSError) as error:
            return f"The hub is away. What you decide here is kept, but nothing can be sent. {error}"
        return None

    def _proposal(self, request: web.Request) -> Proposal:
        if proposal := self._approvals.proposal(request.match_info["run"][:64]):
            return proposal
        raise NotFoundError("No such run has been put to this site, or it has ended undecided.")

    def _results(self, request: web.Request) -> results.SiteResults:
        for kept in results.all_results(self._site):
            if kept.home.run == request.match_info["run"]:
                return kept
        raise NotFoundError("No such run has finished at this site.")


def _text(form: Mapping[str, Any], name: str) -> str:
    return value if isinstance(value := form.get(name), str) else ""


def _number(given: object) -> int:
    if not (isinstance(given, str) and given.isdecimal() and len(given) < 10):
        raise InputError("The form is damaged. Load the page again.")
    return int(given)
