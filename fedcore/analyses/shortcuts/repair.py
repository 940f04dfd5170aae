"""Repair: the model is measured, trains on with the cues given to images at random, and is measured again.

The training itself is an ordinary one, which finds the cues in the run's upload. `erasure` follows it.
"""

from fedcore.analyses.base import RunContext
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.confounding.workflow import check_confounding
from fedcore.analyses.evaluation.workflow import EvaluationResult, evaluate_splits
from fedcore.analyses.shortcuts.intervention import Flips
from fedcore.analyses.shortcuts.workflow import count_flips, searchers
from fedcore.core.values import Value
from fedcore.models.classifier import Cue
from fedcore.protocol.federation import Federation


class Before(Value):
    """The earlier run's model, measured on this run's sites."""

    test: EvaluationResult | None
    confounding: Confounding | None
    flips: dict[str, Flips]  # by the shortcut's id in that run


class Repair(Value):
    run: str  # the earlier one's name
    shortcuts: dict[str, Cue]
    before: Before
    flips: dict[str, Flips]  # after it


async def measure_before(fed: Federation, context: RunContext) -> Before:
    census, model = context.census, context.model
    fed.announce("Testing the model before its repair")
    testers = fed.among(census.sites_with_any("test"))
    test = await evaluate_splits(testers, "test", model, census=census, groupings=census.groupings())
    confounding = await check_confounding(fed, census, model, context.spec) if test else None
    return Before(test=test, confounding=confounding, flips=await flips_of_each(fed, context))


async def flips_of_each(fed: Federation, context: RunContext) -> dict[str, Flips]:
    assert context.repairing
    cues = context.repairing.shortcuts
    counted = await count_flips(searchers(fed, context), context.model, list(cues.values()), context.spec)
    return dict(zip(cues, counted, strict=True))
