"""An unfinished run's results, read from its journal. It writes nothing, so the run does not notice.

It replays no step, so it also reads a run that another version began and that this one cannot finish.
"""

from typing import Any

from fedcore.analyses.attribution.workflow import MonitorResult, MonitorState
from fedcore.analyses.census.tasks import Holdings
from fedcore.analyses.census.workflow import census_of
from fedcore.analyses.evaluation.fitting import positive_in
from fedcore.analyses.evaluation.workflow import Evaluation, EvaluationResult
from fedcore.analyses.training.checkpoint import Checkpoint
from fedcore.analyses.training.workflow import Outcome
from fedcore.bus.blobs import BlobMissingError
from fedcore.bus.codec import decode
from fedcore.bus.hub_side import HubSide
from fedcore.bus.messages import Request
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Nothing
from fedcore.hub.cleanup import END
from fedcore.models.classifier import Classifier
from fedcore.pipeline import privacy_budget
from fedcore.pipeline.results import Results
from fedcore.problems.decision import Decision
from fedcore.spec.experiment import Experiment


class HasEndedError(FedcoreError):
    """The run has ended meanwhile, and its steps' blobs have gone. That is no damage."""


async def results_so_far(hub: HubSide, request: Request) -> Results | None:
    """The results so far, or None until the census has been taken and the model has been made."""
    try:
        return await _read(hub, request)
    except BlobMissingError:
        if await hub.journal(request.id).read(END):
            raise HasEndedError(f'The run "{request.name}" has just ended. Give the command again.') from None
        raise


async def _read(hub: HubSide, request: Request) -> Results | None:
    journal, experiment = hub.journal(request.id), Experiment.model_validate_json(request.experiment)

    async def step(key: str, kind: Any) -> Any:
        committed = await journal.read(key)
        return decode(kind, await hub.kept(request.id).get(committed.entry.result)) if committed else None

    spec, steps = experiment.spec, {key: c.entry.attendance async for key, c in journal.entries() if c.entry.attendance}
    if "census" not in steps or not (model := await step("model", Classifier)):
        return None
    training = monitored = None
    if state := await step("train", Checkpoint[MonitorState] if spec.monitor else Checkpoint[Nothing]):
        census, history, model = state.census, state.history, model.with_weights(state.best.weights).unfitted()
        if (positive := positive_in(spec.evaluation, model.card.classes)) is not None:
            model = model.deciding(Decision(positive=positive))
        training = Outcome(history=history, best_round=history.best_round, final=state.latest.weights, personal={})
        if spec.monitor:
            monitored = MonitorResult(layer=await step("monitor-layer", str), readings=state.seen.readings, strips={})
    else:
        census = census_of(await step("census", dict[str, Holdings]), steps["census"].rejected, spec)
    if tested := await step("tested", Results):
        return tested.model_copy(update={"steps": steps, "monitored": monitored})
    # The test step's figures are left out where they would not describe this model: a strictly secure run journals
    # sums in their place, a second validation may have chosen another round, and a fitted decision rule is not in it.
    has_metrics = not (
        spec.privacy.secure_aggregation or any(key.startswith("last.val") for key in steps) or spec.evaluation.fitted
    )
    test = await step("test", EvaluationResult | None) if has_metrics else None
    spent_earlier = await step("spent-earlier", privacy_budget.Spent)
    return Results(
        experiment=experiment,
        census=census,
        model=model,
        training=training,
        evaluation=Evaluation(test=test, personalised=None, external=None),
        monitored=monitored,
        steps=steps,
        spent=privacy_budget.spent(census, spec, training.history if training else None, spent_earlier),
    )
