"""A user's own model, and the factories that name it in YAML."""

import secrets

import torch
from torch import nn


def network(seed=0, outputs=5):
    """It is in training mode, where its dropout and its batch norm give other results."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        layers = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def unseeded():
    return network(secrets.randbits(60))
