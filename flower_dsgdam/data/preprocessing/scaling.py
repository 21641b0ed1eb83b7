"""Feature standardization, from moments that are summed over all workers."""

from base64 import b64decode, b64encode
from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from flower_dsgdam.schema import Schema, stored_as

FloatArray = NDArray[np.float64]

CONSTANT_FEATURE_TOLERANCE = 1e-14
"""A standard deviation below this fraction of the mean is rounding error."""

HIGH_DIMENSION_THRESHOLD = 1000
"""Above this feature count, rare features are downweighted."""
FEATURES_PER_DAMPING_ROW = 50


class Moments(NamedTuple):
    """For each feature: the value count, and the sums of the deviations and of their squares."""

    counts: FloatArray
    sums: FloatArray
    squares: FloatArray

    @property
    def mean(self) -> FloatArray:
        """The mean deviation from the center; zero for a feature without values."""
        return self.sums / np.maximum(self.counts, 1)


def _serialize_array(values: FloatArray) -> str:
    return b64encode(values.astype("<f8").tobytes()).decode()


def _deserialize_array(values: FloatArray | str) -> FloatArray:
    if isinstance(values, np.ndarray):
        return values
    return np.frombuffer(b64decode(values), "<f8").astype(np.float64)


_Base64Array = Annotated[
    FloatArray, PlainValidator(_deserialize_array), PlainSerializer(_serialize_array)
]


class Standardizer(Schema):
    """A standardized value is `(value - mean) * factor`."""

    mean: Annotated[_Base64Array, stored_as("mean")]
    factor: Annotated[_Base64Array, stored_as("factor")]
    enabled: Annotated[bool, stored_as("standardize")]
    """If false, `mean` is only used to impute missing values. Images are always standardized."""

    @classmethod
    def from_moments(cls, center: FloatArray, moments: Moments, enabled: bool) -> Self:
        """From moments about a `center` close to the mean, which avoids cancellation."""
        mean = center + moments.mean
        variance = moments.squares / np.maximum(moments.counts, 1) - moments.mean**2
        std = np.sqrt(np.maximum(variance, 0))
        # A constant feature gets the factor 0, so that a different value later changes no score.
        is_variable = std > CONSTANT_FEATURE_TOLERANCE * np.abs(mean)
        factor = np.divide(1, std, out=np.zeros_like(std), where=is_variable)
        return cls(mean=mean, factor=factor, enabled=enabled)

    def downweight_rare_features(self, nonzero_counts: FloatArray, row_counts: FloatArray) -> Self:
        """Return a copy with smaller factors for features that are rarely non-zero.

        At unit variance, thousands of rare features dominate the others and overfit their rows.
        """
        excess_feature_count = len(nonzero_counts) - HIGH_DIMENSION_THRESHOLD
        damping = np.minimum(excess_feature_count / FEATURES_PER_DAMPING_ROW, row_counts / 10)
        damping *= 1 - nonzero_counts / np.maximum(row_counts, 1)
        variance = nonzero_counts / np.maximum(nonzero_counts + damping, 1)
        factor = self.factor * np.sqrt(variance)
        return type(self)(mean=self.mean, factor=factor, enabled=self.enabled)
