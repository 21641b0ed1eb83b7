"""User-defined problems and modules."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from flower_dsgdam import Problem


class Shifted(Problem):
    """A classifier x, against an output shift y with a quadratic penalty."""

    def __init__(self, model):
        self.model = model

    def variables(self):
        return self.model, torch.zeros(3)

    def loss(self, x, y, batch):
        return cross_entropy(x(batch[0]) + y, batch[1]) - y.square().sum()


class Instrumental(Problem):
    """Instrumental-variable regression: x is the model, and y a critic of its residuals."""

    def variables(self):
        return nn.Linear(2, 1), nn.Linear(2, 1)

    def loss(self, x, y, batch):
        inputs, instruments, outcomes = batch
        critic = y(instruments).squeeze(1)
        return (critic * (outcomes - x(inputs).squeeze(1)) - critic.square() / 2).mean()


class EdgeCaseModule(nn.Module):
    """Has a frozen layer, a tied weight, an aliased layer, and an unused layer."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(6, 6) for _ in range(3))
        self.second.weight = self.first.weight
        self.alias = self.first
        self.head = nn.Linear(6, 3)

    def forward(self, inputs):
        for layer in (self.frozen, self.first, self.second, self.alias):
            inputs = inputs + layer(inputs).tanh()
        return self.head(inputs)


def with_layer(layer):
    return nn.Sequential(nn.Linear(6, 8), layer, nn.ReLU(), nn.Linear(8, 3))
