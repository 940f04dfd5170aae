"""All that a package needs to add an analysis. docs/how-to/add-an-analysis.md lists the stable members."""

from fedcore.analyses.base import Analysis, Table, answers
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task, task

__all__ = ["GROUPS", "Analysis", "Array", "Bounds", "Classifier", "Federation", "Site", "Table", "Task", "Value"]
__all__ += ["answers", "task"]
