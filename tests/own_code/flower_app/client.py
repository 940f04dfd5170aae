"""A Flower user's client, which knows nothing of fedcore."""

import torch
from flwr.client import NumPyClient
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        blocks = [(nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.MaxPool2d(2)) for inputs, outputs in [(1, 8), (8, 16)]]
        super().__init__(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))


class FlowerClient(NumPyClient):
    def __init__(self, net, trainloader, valloader, local_epochs):
        self.net, self.trainloader, self.valloader, self.local_epochs = net, trainloader, valloader, local_epochs

    def fit(self, parameters, config):
        self.net.load_state_dict(dict(zip(self.net.state_dict(), map(torch.tensor, parameters), strict=True)))
        optimiser = torch.optim.Adam(self.net.parameters(), 2e-3)
        for _ in range(self.local_epochs):
            for batch in self.trainloader:
                optimiser.zero_grad()
                loss = nn.functional.cross_entropy(self.net(batch["img"]), batch["label"])
                loss.backward()
                optimiser.step()
        arrays = [tensor.numpy() for tensor in self.net.state_dict().values()]
        return arrays, len(self.trainloader.dataset), {"train_loss": loss.item()}
