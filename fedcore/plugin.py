"""All that a package needs to add an analysis. docs/plugins.md says which members later releases keep."""

from fedcore.federation.site import Site
from fedcore.federation.steps import Federation
from fedcore.federation.sums import GROUPS, Bounds
from fedcore.federation.tasks import Task, task
from fedcore.models.classifier import Classifier
from fedcore.plugged.analysis import Analysis, Table, answers
from fedcore.values import Array, Value

__all__ = ["GROUPS", "Analysis", "Array", "Bounds", "Classifier", "Federation", "Site", "Table", "Task", "Value"]
__all__ += ["answers", "task"]
