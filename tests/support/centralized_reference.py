"""The centralized optimum of the linear AUC problem, by a solver independent of the package."""

import numpy as np
from sklearn.metrics import roc_auc_score


def fit_centralized_scorer(features, positive, regularization=0.001):
    """With a, b and y solved for, the objective is π(1−π)(wᵀ(Σ₊ + Σ₋)w + (1 − wᵀδ)²) + penalty."""
    mean, scale = features.mean(0), features.std(0)
    scale[scale < 1e-12 * (1 + abs(mean))] = np.inf
    standardized = (features - mean) / scale
    label_variance = positive.mean() * (1 - positive.mean())
    delta = standardized[positive].mean(0) - standardized[~positive].mean(0)
    covariance = sum(
        np.atleast_2d(np.cov(standardized[mask].T, bias=True)) for mask in (positive, ~positive)
    )
    weights = np.zeros(len(delta))
    for _ in range(20):
        penalty = np.diag(regularization / label_variance / (1 + weights**2) ** 2)
        weights = np.linalg.solve(covariance + np.outer(delta, delta) + penalty, delta)
    return lambda inputs: (inputs - mean) / scale @ weights


def compute_centralized_auc(train, test):
    """The optimum's test AUC. `train` and `test` are `(features, positive)` pairs."""
    return roc_auc_score(test[1], fit_centralized_scorer(*train)(test[0]))


def split(features, positive, seed=0):
    """A random 80/20 split into training and test data."""
    order = np.random.default_rng(seed).permutation(len(positive))
    index_sets = np.split(order, [len(order) * 4 // 5])
    return [(features[indices], positive[indices]) for indices in index_sets]


def write_table(path, features, positive):
    header = ",".join([*(f"f{column}" for column in range(features.shape[1])), "label"])
    np.savetxt(path, np.c_[features, positive], "%.17g", ",", header=header, comments="")
    return path
