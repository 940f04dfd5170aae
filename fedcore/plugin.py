"""All that a package needs to add an analysis, a strategy, a local trainer, an attribution method or a problem.

Importing it does not import torch. The guides under docs/how-to say which members later releases keep.
"""

from fedcore.analyses.attribution.base import Attribution, ForwardPass
from fedcore.analyses.base import Analysis, Chart, RunContext, Table, answers
from fedcore.analyses.training.strategies.base import FIT, Round, SiteHalf, Step, Strategy, StrategyState
from fedcore.analyses.training.trainer import LocalTrainer, Sample, TrainContext, TrainStats
from fedcore.analyses.training.update import stepped
from fedcore.core.errors import InputError
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.problems.base import Metric, Prediction, Problem
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task, task

__all__ = ["GROUPS", "Array", "Bounds", "Classifier", "Federation", "InputError", "Site", "Task", "Value", "task"]
__all__ += ["Analysis", "Chart", "RunContext", "Table", "answers"]
__all__ += ["FIT", "Round", "SiteHalf", "Step", "Strategy", "StrategyState", "stepped"]
__all__ += ["LocalTrainer", "Sample", "TrainContext", "TrainStats"]
__all__ += ["Attribution", "ForwardPass"]
__all__ += ["Metric", "Prediction", "Problem"]
