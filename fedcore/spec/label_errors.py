"""The Experiment's `labelErrors` section."""

from pydantic import Field

from fedcore.spec.sections import Section


class LabelErrorSpec(Section):
    embed_size: int = Field(168, ge=28, le=518, multiple_of=14)
    """The side in pixels at which DINOv2, of 88 MB, sees each image. The time grows with its square, and below about
    168 the lists get much worse."""
