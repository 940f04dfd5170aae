"""An Experiment as the API server holds it, and the run that it stands for on the hub."""

import json
from dataclasses import dataclass
from typing import Any

from fedcore.bus.messages import DesiredState, Request
from fedcore.hub.client import request_for
from fedcore.spec.experiment import check_can_pool
from fedcore.spec.loading import as_text, experiment_from

GROUP, VERSION, PLURAL = "fedcore.dev", "v1alpha1", "experiments"
FINALIZER = f"{GROUP}/run"
OWNER = f"{GROUP}/resource"  # an annotation of the hub's copy: NAMESPACE/RUN
APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
OF_KUBERNETES = ("apiVersion", "kind", "status")


@dataclass(frozen=True)
class Resource:
    content: dict[str, Any]

    @property
    def metadata(self) -> dict[str, Any]:
        return self.content["metadata"]

    @property
    def name(self) -> str:
        return self.metadata["name"]

    @property
    def run(self) -> str:
        """The run's id. It is the UID, so a second submission is the same run, and a recreated resource is another."""
        return self.metadata["uid"].replace("-", "")

    @property
    def generation(self) -> int:
        return self.metadata["generation"]

    @property
    def finalizers(self) -> list[str]:
        return self.metadata.get("finalizers", [])

    @property
    def is_deleted(self) -> bool:
        return "deletionTimestamp" in self.metadata

    @property
    def desired_state(self) -> DesiredState:
        return "suspend" if self.content["spec"].get("suspend") else "run"

    def request(self) -> Request:
        """Builds the request. Raises InputError for what the CRD cannot see, such as misspelt or conflicting fields."""
        annotations = self.metadata.get("annotations", {})
        shown = {name: text for name, text in annotations.items() if name == "description"}
        metadata = {"name": self.name, "annotations": shown | {OWNER: self._owner_of(self.run)}}
        spec = _with_empty_fields(self.content, _parsed(annotations.get(APPLIED, "")))["spec"]
        spec = {name: as_text(value) for name, value in spec.items() if name != "suspend"}
        strays = {name: value for name, value in self.content.items() if name not in OF_KUBERNETES}
        experiment = experiment_from(strays | {"metadata": metadata, "spec": spec})
        check_can_pool(experiment.spec.evaluation, pool=None)
        return request_for(experiment, self.run).model_copy(update={"wish": self.desired_state})

    def succeeds(self, other: Request) -> bool:
        """Whether `other` came from an earlier resource of this name. A pulled and resubmitted copy has another id."""
        return json.loads(other.experiment)["metadata"].get("annotations", {}).get(OWNER) == self._owner_of(other.id)

    def _owner_of(self, run: str) -> str:
        return f"{self.metadata['namespace']}/{run}"


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _with_empty_fields(stored: Any, applied: Any) -> Any:
    """Restores empty fields. `kubectl apply` drops a line such as "train:", and the run would then not train."""
    if not (isinstance(stored, dict) and isinstance(applied, dict)):
        return stored
    empty = {name: None for name, value in applied.items() if value is None}
    return empty | {name: _with_empty_fields(value, applied.get(name)) for name, value in stored.items()}
