"""From a text to the request for its hidden states, and from their result to its embedding."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowmill.engine.pooling import unpack_states
from rowmill.engine.request import Pooling, Request, Result, new_id
from rowmill.errors import RefusedError
from rowmill.models.architectures import build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import read_config
from rowmill.models.kinds import DEFAULT_EMBEDDING_MODEL
from rowmill.models.sentence_config import MODULES, Dense, read_sentence_config
from rowmill.models.tensors import list_tensors
from rowmill.text.framing import Framer
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A stage after the pooling. None may call BLAS, whose order of summing varies with its threads.
VectorMap = Callable[[NDArray[np.float64]], NDArray[np.float64]]


class Embedder:
    """A model has one. Several threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        folder = tokenizer.folder
        self.config = config = read_sentence_config(folder)
        self.framer = Framer(tokenizer)
        self.context = context
        network = build_network(read_config(folder))
        self._layers, self.size = (network.shape.layers,), network.shape.hidden
        self._stages: list[VectorMap] = []
        if (norm := network.final_norm) is not None:
            # A scale on the final norm is the logits', and its epsilon is for the unscaled stream.
            source, norm = Checkpoint(folder, network), replace(norm, scale=1.0)
            bias = source.bias(norm) if norm.centred else None
            eps = norm.eps * network.shape.stream_scale**2
            self._stages.append(partial(_final_norm, source.gain(norm), bias, eps))
        for stage in config.stages:
            if isinstance(stage, Dense):
                self._stages.append(_dense(stage, self.size))
                self.size = stage.outputs
            else:
                self._stages.append(_unit_length)
        self.size = min(self.size, config.dimensions or self.size)
        _warn_if_untrained(folder, config.pooling)

    def limit(self, asked: int | None = None) -> int:
        """The most tokens that are read of a text, its prompt and marks included."""
        most = min(asked or self.config.max_tokens or self.context, self.context)
        if most <= (marks := len(self.framer.start) + len(self.framer.end)):
            raise RefusedError(
                f"The model adds {marks} tokens to a text, so allow more than {most}."
            )
        return most

    def request(self, text: str, prompt: str, limit: int) -> tuple[Request, bool]:
        """Also says whether the text was cut."""
        ids, truncated = self._frame(prompt + text, limit)
        skipped = 0
        if prompt and not self.config.pools_prompt:
            skipped = len(self._frame(prompt, limit)[0]) - bool(self.framer.end)
        return self.request_of(ids, skipped), truncated

    def request_of(self, ids: tuple[int, ...], skipped: int = 0) -> Request:
        """The first `skipped` tokens are read, but not pooled."""
        if self.config.pooling == "lasttoken":  # so that all before it can be shared
            return Request(new_id(), ids, pooling=Pooling(self._layers, max(0, len(ids) - 1)))
        stop = skipped + 1 if self.config.pooling == "cls" else None
        return Request(new_id(), ids, pooling=Pooling(self._layers, skipped, stop))

    def embedding(self, request: Request, result: Result) -> NDArray[np.float32]:
        assert request.pooling is not None
        vector = unpack_states(result.states, request.pooling)[0, 0].astype(np.float64)
        if self.config.pooling == "mean_sqrt_len_tokens":
            vector *= math.sqrt(len(request.prompt) - request.pooling.start)
        for stage in self._stages:
            vector = stage(vector)
        return np.asarray(vector[: self.size], "<f4")

    def _frame(self, text: str, limit: int) -> tuple[tuple[int, ...], bool]:
        return self.framer.frame(text.lower() if self.config.lower_case else text, limit)


def _final_norm(
    gain: NDArray[np.float32], bias: NDArray[np.float32] | None, eps: float, x: NDArray[np.float64]
) -> NDArray[np.float64]:
    x = x if bias is None else x - x.mean()
    x = x * gain / math.sqrt(np.square(x).mean() + eps)
    return x if bias is None else x + bias


def _unit_length(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return x / max(math.sqrt(np.square(x).sum()), 1e-12)


def _dense(dense: Dense, inputs: int) -> VectorMap:
    stored = list_tensors(dense.weights)

    def read(name: str, *shape: int) -> NDArray[np.float64]:
        if name not in stored:
            raise RefusedError(f"{dense.weights} has no tensor {name}. Download it again.")
        stored[name].check(shape, "the module before it")
        return stored[name].read().astype(np.float64)

    weight = read("linear.weight", dense.outputs, inputs)
    bias = read("linear.bias", dense.outputs) if dense.bias else 0.0

    def apply(x: NDArray[np.float64]) -> NDArray[np.float64]:
        y: NDArray[np.float64] = np.einsum("oi,i->o", weight, x) + bias
        return np.tanh(y) if dense.tanh else y

    return apply


def _warn_if_untrained(folder: Path, pooling: str) -> None:
    if not (folder / MODULES).is_file():
        log.warning(
            "The model has no %s to say how it embeds a text, so an embedding is %s, not "
            "normalised. A model that was trained for it, such as %s, does far better.",
            MODULES,
            "the mean of its tokens' states" if pooling == "mean" else "its last token's state",
            DEFAULT_EMBEDDING_MODEL,
        )
