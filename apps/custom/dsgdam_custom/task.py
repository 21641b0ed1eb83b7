"""The model, the minimax problem and the data. Replace all three with your own."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from flower_dsgdam import Problem


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    def forward(self, images):
        return self.layers(images)


class WorstLighting(Problem):
    """x classifies digits, while y perturbs the brightness of each pixel to maximize the loss."""

    def variables(self):
        return Net(), torch.zeros(64)

    def loss(self, x, y, batch):
        images, labels = batch
        return cross_entropy(x(images + y), labels)

    def project(self, y):
        return y.clamp(-0.05, 0.05)

    def metrics(self, x, y, batch):
        images, labels = batch
        return {"test_accuracy": (x(images).argmax(1) == labels).float().mean()}


def load_data(partition_id, num_partitions):
    images, labels = load_digits(return_X_y=True)
    partition = slice(partition_id, None, num_partitions)
    return torch.tensor(images[partition] / 16), torch.tensor(labels[partition])
