"""What is fixed for a question before its first row. It is plain JSON, which the journal keeps."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from rowmill.tasks.shots import Shot

if TYPE_CHECKING:
    from rowmill.tasks.questions.regression import Array


@dataclass(frozen=True)
class Head:
    """A linear map from hidden states to each label's score. Its arrays are float32 in base64."""

    form: str
    eighths: Sequence[int]  # the layers that it reads, in eighths of the model's depth
    centre: str  # [parts, hidden]
    spread: str  # [parts, hidden]
    weights: str  # [labels, parts * hidden + 1]

    @classmethod
    def of(
        cls, form: str, eighths: Sequence[int], centre: "Array", spread: "Array", weights: "Array"
    ) -> Self:
        arrays = (array.astype("<f4").tobytes() for array in (centre, spread, weights))
        return cls(form, eighths, *(base64.b64encode(array).decode() for array in arrays))

    @cached_property
    def _arrays(self) -> list["Array"]:
        import numpy as np

        stored = (self.centre, self.spread, self.weights)
        return [np.frombuffer(base64.b64decode(text), "<f4").astype(float) for text in stored]

    def scores(self, states: "Array") -> list[float]:
        """`states` is [parts, hidden]. It avoids BLAS, whose order of summing varies."""
        from rowmill.tasks.questions.regression import features

        centre, spread, weights = self._arrays
        [row] = features(states[None], centre.reshape(states.shape), spread.reshape(states.shape))
        return list((weights.reshape(-1, len(row)) * row).sum(axis=1).tolist())


@dataclass(frozen=True)
class Fit:
    """A label's logit is the head's score, plus each form's log-probability times its weight."""

    way: str = "none"  # in which the examples are used: none, prompt, head or both
    weights: Mapping[str, float] = field(default_factory=dict)
    biases: Mapping[str, Sequence[float]] = field(default_factory=dict)  # undo a form's leaning
    shots: tuple[Shot, ...] = ()
    head: Head | None = None
    examples: int = 0
    accuracy: Sequence[float] | None = None  # balanced; with the ends of its 95% interval

    @property
    def forms(self) -> list[str]:
        """Those in which a row is put: for their scores, or for the head."""
        return list(dict.fromkeys([*self.weights, *([self.head.form] if self.head else [])]))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        shots = tuple((tuple(item), answer) for item, answer in data["shots"])
        return cls(**{**data, "shots": shots, "head": data["head"] and Head(**data["head"])})
