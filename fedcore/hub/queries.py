"""Puts questions about finished runs' models to the sites. Each is a short run, which is removed once it is read."""

import uuid
from collections.abc import Callable
from typing import TypeVar

from fedcore.bus.codec import decode
from fedcore.core.errors import FedcoreError
from fedcore.hub.client import HubClient, failure_of
from fedcore.models.classifier import Upload
from fedcore.models.contributions import Answers, Query
from fedcore.protocol.disclosures import QUERY_ABOUT
from fedcore.spec.experiment import Experiment, Metadata

T = TypeVar("T")
CANCEL_SECONDS = 10


async def ask_the_sites(
    client: HubClient, about: Experiment, query: Query, say: Callable[[str], None] = lambda _: None
) -> Answers:
    """Has the sites answer a provenance query about the finished run of the Experiment `about`."""
    name = f"{about.metadata.name[:48].rstrip('.-')}-trace-{uuid.uuid4().hex[:8]}"
    description = (
        f'Only a question about the finished run "{about.metadata.name}": '
        f"each site answers {len(query.gradients)} inputs with one number each."
    )
    metadata = Metadata(name=name, annotations={"description": description, QUERY_ABOUT: query.run})
    question = about.model_copy(update={"metadata": metadata})
    return await answer_to(client, question, Upload(weights={}, query=query), Answers, say)


async def answer_to(
    client: HubClient, question: Experiment, upload: Upload, kind: type[T], say: Callable[[str], None]
) -> T:
    """Submits a question as a run and returns its results. `say` is called with each new reason for a wait."""
    await client.submit(question, upload)
    name, said = question.metadata.name, None
    async for view in client.retrying_forever().follow(name):
        if (waiting := view.status.waiting) and waiting != said:
            say(said := waiting)
        if view.has_ended or view.status.failure:
            break
    if view.status.failure:
        await _withdraw(client, name)
        raise failure_of(view)
    if view.status.results is None:
        raise FedcoreError(f'The question "{name}" was cancelled at the hub. Give the command again.')
    answers = decode(kind, await client.hub.kept(view.requested.request.id).get(view.status.results))
    await client.remove(view.requested)
    return answers


async def _withdraw(client: HubClient, name: str) -> None:
    """Cancels and removes a question that has failed, which would otherwise count among its submitter's runs."""
    await client.set_desired_state(name, "cancel")
    if (view := await client.answer(name, within=CANCEL_SECONDS)).has_ended:
        await client.remove(view.requested)
