"""Comparisons of `state_dict`s."""

import torch


def flatten_weights(weights):
    return torch.cat([tensor.flatten() for _, tensor in sorted(weights.items())])


def is_bitwise_equal(actual, expected):
    return torch.equal(flatten_weights(actual), flatten_weights(expected))


def compute_relative_error(actual, expected):
    expected_vector = flatten_weights(expected)
    return float((flatten_weights(actual) - expected_vector).norm() / expected_vector.norm())
