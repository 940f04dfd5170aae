"""How a command reaches a standing hub."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fedcore.cli.printing import err
from fedcore.cli.stopping import stoppable
from fedcore.errors import FedcoreError, InputError, by_reason

if TYPE_CHECKING:
    import numpy as np

    from fedcore.bus.connection import Login
    from fedcore.bus.link import Link
    from fedcore.hub.control import Control
    from fedcore.models.accounts import Query

T = TypeVar("T")


def at(hub: str | None, act: Callable[["Control"], Awaitable[T]]) -> T:
    from fedcore.hub.address import access_to
    from fedcore.hub.submitter_control import control_for

    access = access_to(hub)
    return _linked(access.login, lambda link: act(control_for(link, access)))


def as_keeper(hub: str | None, act: Callable[["Link"], Awaitable[T]]) -> T:
    from fedcore.bus.accounts import is_submitter
    from fedcore.hub.address import access_to

    if is_submitter((access := access_to(hub)).login):
        raise InputError("A submitter has no say in who may join. Give the hub's own login as --hub.")
    return _linked(access.login, act)


def relayed(folder: Path, address: str, query: "Query") -> dict[str, "np.ndarray"]:
    from fedcore.hub.querying import ask_the_sites
    from fedcore.report.folder import read_experiment

    with stoppable("Stopped."):
        answers = at(address, lambda control: ask_the_sites(control, read_experiment(folder), query, err))
    if not answers.scores:
        raise FedcoreError("\n".join(["No site answered.", *by_reason(answers.reasons)]))
    for line in by_reason(answers.reasons):
        err(f"Left out: {line}")
    return answers.scores


def _linked(login: "Login", act: Callable[["Link"], Awaitable[T]]) -> T:
    import asyncio

    from fedcore.bus.link import connect

    async def connected() -> T:
        async with connect(login, is_patient=False) as link:
            return await act(link)

    with stoppable("Stopped. The hub's runs go on."):
        return asyncio.run(connected())
