"""The pages of `fedcore console`: the runs, one run, two side by side, and a run's concepts and report."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, TypeVar, get_args

from aiohttp import web
from markupsafe import Markup

from fedcore.bus.messages import DesiredState
from fedcore.console import charts
from fedcore.console.gate import Gate
from fedcore.console.history import Part, RunHistory
from fedcore.console.link import HubAwayError
from fedcore.console.runs import Outcome, RunCard, Runs
from fedcore.console.server import VISITOR, NotFoundError, application, page, paged, rendered, see
from fedcore.core.errors import InputError
from fedcore.core.values import Json
from fedcore.report.page import render
from fedcore.report.section import csv_files
from fedcore.runs.comparison import differing_settings, setting_in_words
from fedcore.runs.report import SECTIONS

RUNS_SHOWN, SITES_SHOWN, CONCEPTS_SHOWN, CHECKS_SHOWN = 50, 20, 24, 20
MAX_REMEMBERED = 64  # answers, to show while the hub is away
CONCEPT_ORDERS: dict[str, Callable[[Json], float]] = {
    "effect": lambda concept: concept["effect"] or 0,
    "effect for its area": lambda concept: (concept["effect"] or 0) / max(concept["area"] or 1, 0.01),
    "TCAV": lambda concept: concept["tcav"]["score"] or 0,
    "images": lambda concept: concept["images"],
}
T = TypeVar("T")


def console_for(runs: Runs, gate: Gate, heading: str) -> web.Application:
    pages = Pages(runs)
    routes = [
        web.get("/", pages.index),
        web.get("/compare", pages.compare),
        web.get("/runs/{key}", pages.run),
        web.get("/runs/{key}/concepts", pages.concepts),
        web.get("/runs/{key}/report", pages.report),
        web.get("/runs/{key}/cancel", pages.confirm_cancel),
        web.post("/runs/{key}/state", pages.steer),
    ]
    return application(gate, routes, {"heading": heading, "menu": {"Runs": "/"}})


class Pages:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._remembered: dict[object, Any] = {}

    async def index(self, request: web.Request) -> web.Response:
        cards, trouble = await self._latest(request, "runs", lambda: self._runs.cards(request[VISITOR]))
        sought = request.query.get("name", "")
        matching = [card for card in cards or [] if sought.casefold() in card.name.casefold()]
        matching.sort(key=lambda card: card.state in ("Succeeded", "Cancelled"))
        shown = paged(request, matching, RUNS_SHOWN)
        return page(request, "runs", trouble=trouble, cards=cards, shown=shown, sought=sought)

    async def run(self, request: web.Request) -> web.Response:
        key, sought = request.match_info["key"], request.query.get("site", "")[:200]
        found, trouble = await self._latest(request, key, lambda: self._followed(request, key))
        if found is None:
            return page(request, "away", trouble=trouble)
        card, history = found
        drawn = _curves_and_timeline(history, len(history.turnout), sought)
        checks = history.checks[::-1][:CHECKS_SHOWN]
        return page(request, "run", trouble=trouble, card=card, history=history, sought=sought, checks=checks, **drawn)

    async def compare(self, request: web.Request) -> web.Response:
        async def both() -> list[tuple[RunCard, RunHistory]]:
            return [await self._followed(request, key) for key in keys]

        if len(set(keys := (request.query.get("first", ""), request.query.get("second", "")))) < 2:
            raise InputError("Choose two different runs to compare.")
        found, trouble = await self._latest(request, keys, both)
        if found is None:
            return page(request, "away", trouble=trouble)
        settings = differing_settings(*(card.spec for card, _ in found))
        return page(
            request,
            "compare",
            trouble=trouble,
            runs=found,
            settings={path: list(map(setting_in_words, values)) for path, values in settings.items()},
            figures=list(dict.fromkeys(title for _, history in found for title in history.found.test)),
            charts=charts.curves_by_run({card.name: history for card, history in found}),
        )

    async def concepts(self, request: web.Request) -> web.Response:
        (card, (summary, pictures)), query = await self._finished(request), request.query
        order, sought = (
            query.get("order", "") if query.get("order") in CONCEPT_ORDERS else "effect",
            query.get("name", ""),
        )
        every = [one | {"anchor": f"concept-{number}"} for number, one in enumerate(summary["concepts"])]
        chosen = [
            one
            for one in every
            if query.get("class", "") in ("", one["class"])
            and sought.casefold() in f"{one['id']} {one['name']}".casefold()
        ]
        shown = paged(request, sorted(chosen, key=CONCEPT_ORDERS[order], reverse=True), CONCEPTS_SHOWN)
        cards = [one | {"pictures": pictures.with_urls(one["gallery"])} for one in shown.items]
        return page(
            request,
            "concepts",
            card=card,
            classes=sorted({one["class"] for one in every}),
            orders=list(CONCEPT_ORDERS),
            chosen={"class": query.get("class", ""), "order": order, "name": sought},
            shown=shown._replace(items=cards),
            plot=charts.concept_map(cards),
            largest_effect=max([1e-9, *(abs(one["effect"] or 0) for one in every)]),
        )

    async def report(self, request: web.Request) -> web.Response:
        _, (summary, pictures) = await self._finished(request)
        text = await asyncio.to_thread(render, SECTIONS, summary, pictures, csv_files(SECTIONS, summary), None)
        return web.Response(body=text.encode(errors="replace"), content_type="text/html", charset="utf-8")

    async def confirm_cancel(self, request: web.Request) -> web.Response:
        return page(request, "cancel", card=await self._card(request))

    async def steer(self, request: web.Request) -> web.Response:
        card, desired = await self._card(request), (await request.post()).get("state")
        if desired not in get_args(DesiredState):
            raise InputError("A run can be suspended, resumed or cancelled.")
        await self._runs.steer(card, desired)  # type: ignore[arg-type]
        return see(f"/runs/{card.key}")

    async def _card(self, request: web.Request) -> RunCard:
        return await self._runs.card(request[VISITOR], request.match_info["key"])

    async def _followed(self, request: web.Request, key: str) -> tuple[RunCard, RunHistory]:
        card = await self._runs.card(request[VISITOR], key)
        return card, await self._runs.history(card)

    async def _finished(self, request: web.Request) -> tuple[RunCard, Outcome]:
        if not (card := await self._card(request)).has_report:
            raise NotFoundError(f'The run "{card.name}" has no report: it is {card.state}.')
        return card, await self._runs.outcome(card)

    async def _latest(
        self, request: web.Request, what: object, read: Callable[[], Awaitable[T]]
    ) -> tuple[T | None, str | None]:
        """What `read` gives. While the hub is away, it is what this visitor last got, with a warning for the page."""
        earlier = self._remembered.get(key := (request[VISITOR], what))
        try:
            found = await read()
        except HubAwayError as error:
            return earlier, f"The hub is away{', so this is what it last said' * (earlier is not None)}. {error}"
        except InputError:
            self._remembered.pop(key, None)
            raise
        self._remembered.pop(key, None)
        self._remembered = dict([*self._remembered.items(), (key, found)][-MAX_REMEMBERED:])
        return found, None


@lru_cache(maxsize=32)
def _curves_and_timeline(history: RunHistory, rounds: int, sought: str) -> dict[str, Markup | bool]:
    """Renders the curves and the timeline. `rounds` is only a key for the cache, since they change when it does."""
    sites = history.participation()
    matching = [one for one in sites if sought.casefold() in one.site.casefold()]
    timeline = {"history": history, "sites": matching[:SITES_SHOWN], "matching": len(matching), "Part": Part}
    return {
        "curves": Markup(
            rendered("curves", charts=charts.curves_by_site(history, sought), has_sites=bool(history.site_curves))
        ),
        "timeline": Markup(rendered("timeline", **timeline)),
        "has_many_sites": len(sites) > len(charts.SITE_COLOURS),
    }
