"""`weight`, `max_batch_weight` and `key`: checking them, and applying them to a value."""

import math
from collections.abc import Callable, Hashable
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError, ResourceExhaustedError


class Criteria:
    def __init__(
        self,
        weight: Callable[[Any], float] | None,
        max_batch_weight: float | None,
        key: Callable[[Any], Hashable] | None,
    ) -> None:
        arguments.callback("weight", weight)
        arguments.callback("key", key)
        if (weight is None) != (max_batch_weight is None):
            raise InvalidArgumentError("weight and max_batch_weight need each other")
        self.max_batch_weight = (
            math.inf
            if max_batch_weight is None
            else arguments.amount("max_batch_weight", max_batch_weight)
        )
        if not self.max_batch_weight:
            raise InvalidArgumentError("max_batch_weight must be more than 0")
        self._weight, self._key = weight, key
        self.is_any_given = weight is not None or key is not None

    def key_of(self, label: str, value: object) -> Hashable:
        if self._key is None:
            return None
        key = self._key(value)
        arguments.key(label, key)
        return key

    def weight_of(self, label: str, value: object) -> float:
        if self._weight is None:
            return 0.0
        weight = arguments.amount(f"{label}: a weight", self._weight(value))
        if weight > self.max_batch_weight or weight == math.inf:
            raise ResourceExhaustedError(
                f"{label}: a value of weight {weight:g} can never fit "
                f"max_batch_weight={self.max_batch_weight:g}"
            )
        return weight
