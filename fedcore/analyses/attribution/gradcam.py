"""Grad-CAM (Selvaraju et al. 2017): a layer's channels, each weighted by the mean gradient of a class's logit."""

import torch

from fedcore.analyses.attribution.base import Attribution, ForwardPass
from fedcore.models.layers import as_map


class GradCam(Attribution):
    """Grad-CAM without the paper's final ReLU, so that cells which speak against the class still have an order."""

    needs_layer = True

    def maps(self, batch: ForwardPass) -> torch.Tensor:
        assert batch.activations is not None
        [gradients] = torch.autograd.grad(batch.scores.sum(), batch.activations)
        gradients, activations = (as_map(one, batch.inputs.shape[2:]) for one in (gradients, batch.activations))
        return (gradients.mean(dim=tuple(range(2, gradients.ndim)), keepdim=True) * activations).sum(dim=1)
