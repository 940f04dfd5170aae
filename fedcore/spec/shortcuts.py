"""The Experiment's `shortcuts` section."""

from pydantic import Field

from fedcore.spec.sections import Section

PATCH_MODEL, PATCH_WIDTH = "facebook/dinov2-small", 384


class ShortcutSpec(Section):
    regions: bool = True
    """Also look for cues in a part of the image, such as stamps, rulers and hair. That takes DINOv2, of 88 MB."""
    images: int = Field(1000, ge=1, le=100_000)
    """In how many patients' images each site looks for regions. Each takes 200 kB of its disk during the run."""
    test_images: int = Field(100, ge=1, le=100_000)
    """On how many of its validation and test images each site tests a candidate. Each takes three forward passes."""
    max_candidates: int = Field(8, ge=1, le=1000)
    """The most candidate shortcuts that are tested of each kind: cameras' looks, and regions."""
