import pytest
import torch
from torch import nn

from fedcore.analyses.provenance.tracefl import Call, products

INPUTS, SITES = 3, 2


class Doubling(nn.Linear):
    def forward(self, given):
        return 2 * super().forward(given)


@pytest.mark.parametrize("changing", [("weight", "bias"), ("weight",), ("bias",)])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(5, 4), (5,)),
        (nn.Linear(700, 400), (2, 700)),  # several blocks
        (Doubling(5, 4), (2, 5)),
        (nn.LayerNorm((2, 5)), (6, 2, 5)),
        (nn.Conv1d(4, 6, 3), (4, 9)),
        (nn.Conv2d(4, 6, (3, 2), stride=2, padding=(2, 1), dilation=2), (4, 9, 7)),
        (nn.Conv2d(4, 6, 3, padding=1), (4, 20, 20)),
        (nn.Conv2d(4, 6, 3, groups=2), (4, 9, 7)),
        (nn.Conv2d(4, 6, 3, padding="same"), (4, 9, 7)),
        (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (4, 9, 7)),
    ],
    ids=str,
)
def test_a_batch_gives_what_a_backward_pass_for_each_input_gives(layer, shape, changing):
    torch.manual_seed(0)
    given = torch.randn(INPUTS, *shape, dtype=torch.float64)
    influence = torch.randn_like(layer.double()(given))
    parameters = [layer.get_parameter(name) for name in changing]
    updates = [torch.randn(SITES, *parameter.shape, dtype=torch.float64) for parameter in parameters]

    found = products(Call(layer, (given,), influence, INPUTS), dict(zip(changing, updates, strict=True)))

    for row in range(INPUTS):
        gradients = torch.autograd.grad((layer(given[row : row + 1]) * influence[row]).sum(), parameters)
        expected = sum((update * own).flatten(1).sum(dim=1) for update, own in zip(updates, gradients, strict=True))
        torch.testing.assert_close(found[row], expected)
