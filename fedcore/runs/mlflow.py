"""Logs a run to MLflow: its settings, its figures by round, and the report. Nothing under `private/` is sent."""

import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedcore.core.errors import FedcoreError, InputError
from fedcore.runs.folder import read_experiment, read_summary
from fedcore.runs.integrity import run_digest
from fedcore.runs.layout import EXPERIMENT, REPORT, SUMMARY, has_old_layout

DIGEST_TAG = "fedcore.digest"  # by which a run that has been logged is recognised
MAX_KEY, MAX_VALUE = 250, 6000  # MLflow's limits


def tracking_address(given: str | None) -> str | None:
    """The address to log to: the given one, or else MLFLOW_TRACKING_URI if MLflow is installed."""
    if given and not find_spec("mlflow"):
        raise InputError("--mlflow needs one more package. Install it with: pip install mlflow-skinny")
    return given or (os.environ.get("MLFLOW_TRACKING_URI") if find_spec("mlflow") else None)


def log_run(folder: Path, address: str) -> str:
    """Logs a finished run, and returns its id in MLflow. Logging it again replaces its files, and adds nothing."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from mlflow.exceptions import MlflowException

    from fedcore.runs.tensorboard import scalars_of

    summary, spec = read_summary(folder), read_experiment(folder).spec
    written = spec.model_dump(by_alias=True, exclude_none=True)
    try:
        client, name = MlflowClient(address), os.environ.get("MLFLOW_EXPERIMENT_NAME", spec.dataset)
        group = (
            found.experiment_id if (found := client.get_experiment_by_name(name)) else client.create_experiment(name)
        )
        digest = run_digest(summary)
        earlier = client.search_runs([group], f"tags.`{DIGEST_TAG}` = '{digest}'")
        run = (
            earlier[0] if earlier else client.create_run(group, tags={DIGEST_TAG: digest}, run_name=summary["name"])
        ).info
        if run.status != "FINISHED":
            scalars = ((step, tag, value) for step, tag, value in scalars_of(summary) if isinstance(value, float))
            metrics = [Metric(_key(tag), value, run.start_time, step) for step, tag, value in scalars]
            settings = [Param(_key(path), str(value)[:MAX_VALUE]) for path, value in _leaves(written)]
            client.log_batch(run.run_id, metrics=metrics, params=settings)
        # In the old layout, the report holds pictures and the summary the fingerprints of the sites' data.
        for file in [EXPERIMENT] if has_old_layout(summary) else [SUMMARY, EXPERIMENT, REPORT]:
            client.log_artifact(run.run_id, str(folder / file))
        client.set_terminated(run.run_id)
    except (MlflowException, ImportError) as error:
        reason = re.sub(r"//[^/@\s]*@", "//", str(error))  # an address may hold a password
        raise FedcoreError(
            f'MLflow did not take the run: {reason:.400}\n"fedcore report --mlflow" tries again.'
        ) from None
    return run.run_id


def _leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _key(text: str) -> str:
    """A valid MLflow key. A site's name may hold characters that MLflow refuses, or would read as a path."""
    return re.sub(r"[^\w ./-]|\.(?=\.|/|$)|/(?=/|$)", lambda found: f"_{ord(found[0]):x}", text)[:MAX_KEY]
