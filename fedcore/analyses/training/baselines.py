"""The baselines of federated training: centralised training on the pooled data, and local training at each site.

Each has the federation's initial model, recipe and number of epochs, and chooses its best round by its own validation
data.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from fedcore.analyses.census.tasks import CountImages
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.training.workflow import NOBODY, Trained, Training
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import EvaluationSpec
from fedcore.spec.train import TrainSpec

FEDERATED_ONLY = {
    *("personalize", "strategy", "strategy_settings", "proximal_mu", "faulty_sites", "buffer_size", "staleness_cap"),
    *("server_learning_rate", "server_momentum"),
}


async def train_baselines(
    fed: Federation, census: Census, training: Training[Any], spec: EvaluationSpec, pool: str | None
) -> AsyncIterator[tuple[Federation, str | None, Trained[Any]]]:
    """Yields each baseline with the view that holds its steps, and with its site, or None if it is centralised."""
    recipe = training.spec.model_dump(exclude=FEDERATED_ONLY)
    parts = training.parts.model_copy(update={"personal": []})
    alone = Training(training.start, TrainSpec(**recipe), parts, NOBODY, is_baseline=True)
    if pool and "centralised" in (spec.baselines or []):
        place = fed.within("centralised")
        holdings = await place.among([pool]).collect("census", CountImages())
        pooled = Census(classes=census.classes, sites=holdings)
        yield place, None, await replace(alone, stage="Training on the pooled images").run(place, pooled)
    for number, site in enumerate(census.sites_with("train") if "alone" in (spec.baselines or []) else [], 1):
        place, own = fed.within(f"alone-{number}"), Census(classes=census.classes, sites={site: census.sites[site]})
        yield place, site, await replace(alone, stage=f"Training {site} alone").run(place, own)
