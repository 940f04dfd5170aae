"""A user's own model and other parts, installed under entry points."""

import torch
from torch import nn

ENTRY_POINTS = """
[fedcore.models]
net = tests.plugins:Net
broken = builtins:len
[fedcore.transforms]
invert = torchvision.transforms.functional:invert
[fedcore.losses]
margin = torch.nn:MultiMarginLoss
[fedcore.datasets]
greys = tests.plugins:GREYS
"""
GREYS = [(torch.full((1, 8, 8), shade / 10), shade % 2) for shade in range(10)]


class Net(nn.Module):
    """With the habits of tutorials: a shared pool, functional activations, view(), and a buffer that is not stored."""

    def __init__(self, outputs):
        super().__init__()
        self.conv1, self.conv2, self.pool = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)
        self.fc1, self.fc2 = nn.Linear(400, 32), nn.Linear(32, outputs)
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        x = self.pool(self.conv2(self.pool(self.conv1(self.gain * x).relu_())).relu_())
        return self.fc2(self.fc1(x.view(-1, 400)).relu())


def install(folder, monkeypatch):
    (about := folder / "theirs-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(folder)
