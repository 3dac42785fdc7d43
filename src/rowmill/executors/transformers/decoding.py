"""One left-padded batch, taken through Transformers' `generate` a token at a time.

`generate` alone knows every architecture's cache and positions, and it cannot be paused. So it runs
in a thread, where a logits processor hands out each step's logits and waits for our tokens.
"""

import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

PAD = 0  # any token will do, since the mask hides it


class _Closed(BaseException):
    """Unwinds `generate`."""


class Decoding:
    def __init__(self, model: Any, rows: Sequence[Sequence[int]], steps: int) -> None:
        self.width = max(map(len, rows))
        self.steps = steps  # the most times that `logits` may be called
        self.taken = 0
        self._tokens: SimpleQueue[Sequence[int] | None] = SimpleQueue()
        self._logits: SimpleQueue[Tensor | BaseException] = SimpleQueue()
        tokens = [[PAD] * (self.width - len(row)) + list(row) for row in rows]
        mask = [[0] * (self.width - len(row)) + [1] * len(row) for row in rows]
        self._thread = threading.Thread(target=self._run, args=(model, tokens, mask), daemon=True)

    def logits(self, last_tokens: Sequence[int] = ()) -> Tensor:
        """[rows, vocabulary] in float32. Every call but the first gives the tokens just chosen."""
        if self.taken:
            self._tokens.put(last_tokens)
        else:
            self._thread.start()
        self.taken += 1
        outcome = self._logits.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        self._tokens.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _run(self, model: Any, tokens: list[list[int]], mask: list[list[int]]) -> None:
        try:
            model.generate(
                input_ids=torch.tensor(tokens, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                max_new_tokens=self.steps,
                logits_processor=LogitsProcessorList([self._exchange]),
            )
            raise RuntimeError("Transformers' generate ended before it was told to.")
        except _Closed:
            pass
        except BaseException as error:
            self._logits.put(error)

    def _exchange(self, _tokens: Tensor, logits: Tensor) -> Tensor:
        # Some models ban tokens with minus infinity, which to the sampler would mean an overflow.
        self._logits.put(logits.float().clamp(min=torch.finfo(torch.float32).min))
        chosen = self._tokens.get()
        if chosen is None:
            raise _Closed
        at = torch.tensor(chosen, device=logits.device)[:, None]
        return torch.zeros_like(logits).scatter_(1, at, 1.0)  # `generate` takes the likeliest
