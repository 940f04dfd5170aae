"""The Experiment's `evaluation` section: how the model is tested."""

from typing import Literal

from fedcore.spec.sections import Section


class EvaluationSpec(Section):
    held_out_sites: list[str] | None = None
    """Sites that neither train nor validate. All their images test the model as an outsider's would."""
    baselines: list[Literal["centralised", "alone"]] | None = None
    """Also train on the pooled images (`fedcore run` only), or at each site alone, with the same recipe."""
