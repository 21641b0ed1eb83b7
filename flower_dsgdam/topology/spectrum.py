"""The eigenvalues of a mixing matrix that determine the convergence rate of gossip."""

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal
from scipy.sparse import csr_array

_MAX_DENSE_SIZE = 300
_TOLERANCE = 1e-6  # relative to the distance from ±1, which is the gap


def compute_extreme_eigenvalues(weights: csr_array) -> tuple[float, float]:
    """The minimum and maximum eigenvalues of W on the subspace of zero-sum vectors."""
    size = weights.shape[0]
    if size == 1:
        return 0.0, 0.0
    if size > _MAX_DENSE_SIZE:
        return _run_lanczos(weights)
    eigenvalues = np.linalg.eigvalsh(weights.toarray())
    return float(eigenvalues[0]), float(eigenvalues[-2])


def _run_lanczos(weights: csr_array) -> tuple[float, float]:
    """Lanczos iteration without restarts, which needs no stored basis for extreme eigenvalues.

    ARPACK's restarts stall on a long ring, whose eigenvalues cluster at both ends, and shift-invert
    exhausts memory on an expander. The iteration count here is about the graph's diameter.
    """
    size = weights.shape[0]
    vector = np.random.default_rng(0).standard_normal(size)
    vector -= vector.mean()
    vector /= np.linalg.norm(vector)
    previous_vector = np.zeros(size)
    diagonal: list[float] = []
    off_diagonal = [0.0]
    estimates, next_check_iteration = (np.inf, -np.inf), 50
    while True:
        product = weights @ vector
        product -= off_diagonal[-1] * previous_vector
        # For vectors this short, einsum is faster than starting BLAS's threads.
        diagonal.append(np.einsum("i,i", product, vector))
        product -= diagonal[-1] * vector
        product -= product.mean()
        norm = np.sqrt(np.einsum("i,i", product, product))
        exhausted = norm < 1e-10 or len(diagonal) > 4 * size
        if exhausted or len(diagonal) == next_check_iteration:
            minimum, maximum = (
                float(eigvalsh_tridiagonal(diagonal, off_diagonal[1:], "i", (index, index))[0])
                for index in (0, len(diagonal) - 1)
            )
            minimum_converged = estimates[0] - minimum <= _TOLERANCE * (1 + minimum)
            maximum_converged = maximum - estimates[1] <= _TOLERANCE * (1 - maximum)
            if exhausted or (minimum_converged and maximum_converged):
                return minimum, maximum
            estimates = minimum, maximum
            next_check_iteration += max(50, next_check_iteration // 5)
        off_diagonal.append(norm)
        previous_vector, vector = vector, product / norm
