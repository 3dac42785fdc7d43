"""A Stepper over a model of Transformers'. A step is one pass of one batch."""

import logging
import time
from collections import Counter, OrderedDict
from dataclasses import replace

import torch

from rowmill.backends.protocol import PAGE_SIZE
from rowmill.backends.step import Answer, Draw, Probe, Scores
from rowmill.backends.torch.devices import Device, is_out_of_memory
from rowmill.backends.torch.plain import PlainKernels
from rowmill.backends.torch.queries import choose
from rowmill.engine.budget import Backoff
from rowmill.engine.group import Branch
from rowmill.engine.intake import Intake
from rowmill.engine.request import EngineStats, Event, Request
from rowmill.engine.settings import EngineSettings
from rowmill.engine.table import RequestTable
from rowmill.executors.transformers.adapters import select
from rowmill.executors.transformers.batching import (
    Limits,
    next_batch,
    prefill_length,
    tokens_to_come,
)
from rowmill.executors.transformers.decoding import PAD, Decoding
from rowmill.executors.transformers.loading import Loaded
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

CPU = Limits(rows=32, prompt_tokens=2048, cached_tokens=None, pads=True)
GPU = Limits(rows=128, prompt_tokens=32_768, cached_tokens=None, pads=True)
_SORTED_BATCHES = 8  # the more rows wait, the nearer in length those of a batch are
_LEAST_TURN = 32  # steps before a batch may be broken up, which costs its rows a new first pass


class _Queue:
    """The branches that are in no batch, in the order of their turn."""

    def __init__(self) -> None:
        self.branches: OrderedDict[Branch, None] = OrderedDict()

    def add(self, sequence: Branch, *, first: bool = False) -> None:
        self.branches[sequence] = None
        self.branches.move_to_end(sequence, last=not first)

    def remove(self, sequence: Branch) -> None:
        sequence.done = True
        self.branches.pop(sequence, None)


class TransformersStepper:
    layers = 0

    def __init__(self, loaded: Loaded, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        shape = loaded.shape
        self.tokenizer = tokenizer
        self.shape = shape
        self.description = f"transformers ({loaded.model.config.model_type}, {loaded.precision})"
        self.context = shape.context
        self._model = loaded.model
        self._settings = settings
        self._serving = settings.use == "server"
        self._device, self._kernels = Device(settings.device), PlainKernels(shape, PAGE_SIZE)
        ends = [*loaded.end_tokens, *([] if tokenizer.end_token is None else [tokenizer.end_token])]
        self._intake = Intake(shape, ends, tokenizer, list(settings.adapters))
        base = CPU if settings.device == "cpu" else GPU
        values = 2 * shape.layers * shape.kv_heads * shape.head_size
        token_bytes = values * loaded.model.dtype.itemsize
        self._limits = replace(
            base,
            rows=settings.batch_size or base.rows,
            cached_tokens=settings.cache_memory and settings.cache_memory // token_bytes,
            pads=loaded.pads,
        )
        self._backoff = Backoff(self._limits.rows)
        if self._serving:
            self._intake.warm_up()
        self._counts: Counter[str] = Counter()
        self._prefill_seconds = self._decode_seconds = 0.0
        self._decoding: Decoding | None = None
        self.reset()

    def reset(self) -> None:
        self._queue = _Queue()
        self._requests = RequestTable(
            self._intake, self._queue, self._counts, serving=self._serving
        )
        self._batch: list[Branch] = []  # rows that are done stay in it, as dead weight
        self._end_batch()

    @property
    def busy(self) -> bool:
        return self._requests.busy

    @property
    def hungry(self) -> bool:
        return len(self._queue.branches) < _SORTED_BATCHES * self._limits.rows

    def add(self, request: Request) -> None:
        refusal = None
        if request.hold or request.started:
            refusal = "The transformers backend cannot split prefill from decode."
        elif request.pooling:
            refusal = (
                "The transformers backend gives no hidden states. The cpu and torch backends "
                "do, for the architectures that they run."
            )
        self._requests.add(request, refusal)

    def abort(self, request_id: int) -> None:
        self._requests.abort(request_id)
        if not self._running():
            self._end_batch()

    def step(self) -> list[Event]:
        return self._requests.step(self._advance)

    def stats(self) -> EngineStats:
        return EngineStats(
            waiting=len(self._queue.branches) + len(self._requests.compiling),
            running=len(self._running()),
            prefill_seconds=self._prefill_seconds,
            decode_seconds=self._decode_seconds,
            **self._counts,
        )

    def close(self) -> None:
        self.reset()
        self._model = None
        torch.cuda.empty_cache()

    def _advance(self) -> None:
        started, first_pass = time.perf_counter(), self._decoding is None
        decoding = self._decoding or self._begin_batch()
        try:
            answers = self._answers(decoding)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._shrink(str(error).partition("\n")[0])
            return
        self._counts["steps"] += 1
        self._counts["last_batch"] = len(answers)
        for row, answer in answers.items():
            if not (branch := self._batch[row]).done:
                if first_pass:
                    branch.group.computed_prompt_tokens += len(branch.group.request.prompt)
                    self._counts["computed_prompt_tokens"] += len(branch.group.request.prompt)
                self._requests.accept(branch, answer)
        if self._should_end(decoding):
            self._backoff.fitted(len(self._batch))
            self._end_batch()
        if first_pass:
            self._prefill_seconds += time.perf_counter() - started
        else:
            self._decode_seconds += time.perf_counter() - started

    def _begin_batch(self) -> Decoding:
        limits = replace(self._limits, rows=self._backoff.limit)
        self._batch = batch = next_batch(list(self._queue.branches), limits)
        for branch in batch:
            del self._queue.branches[branch]
        if self._settings.adapters:
            select(self._model, batch[0].adapter)
        # Even a row that is done moves on a position a step, and none may leave the context.
        room = self.context - max(map(prefill_length, batch))
        steps = max(1, min(room, max(map(tokens_to_come, batch))))
        rows = [branch.tokens[: prefill_length(branch)] for branch in batch]
        self._decoding = Decoding(self._model, rows, steps)
        return self._decoding

    def _answers(self, decoding: Decoding) -> dict[int, Answer]:
        logits = decoding.logits([PAD if b.done else b.tokens[b.first_output] for b in self._batch])
        queries = {row: b.queries(1)[0] for row, b in enumerate(self._batch) if not b.done}
        answers: dict[int, Answer] = {}
        with self._device.active():
            if draws := {row: q for row, q in queries.items() if isinstance(q, Draw)}:
                chosen = choose(self._kernels, self._device, logits[list(draws)], [*draws.values()])
                answers.update(zip(draws, chosen, strict=True))
            for row, query in queries.items():
                if isinstance(query, Probe):
                    values = logits[row].log_softmax(dim=0) if query.normalised else logits[row]
                    answers[row] = Scores(tuple(values[list(query.tokens)].tolist()))
        return answers

    def _should_end(self, decoding: Decoding) -> bool:
        running = len(self._running())
        if not running or decoding.taken == decoding.steps:
            return True
        if decoding.taken < max(_LEAST_TURN, decoding.width // 8):
            return False
        serving = self._serving and bool(self._queue.branches)
        return serving or 4 * running <= len(self._batch)

    def _end_batch(self) -> None:
        """Unfinished rows wait again. In a server they go to the back, so that all take turns."""
        running, decoding = self._running(), self._decoding
        for branch in running if self._serving else reversed(running):
            self._queue.add(branch, first=not self._serving)
        self._batch, self._decoding = [], None
        if decoding:
            decoding.close()

    def _shrink(self, reason: str) -> None:
        batch = self._batch
        if len(batch) == 1:
            self._requests.fail(batch[0].group, f"The device is out of memory: {reason}")
        else:
            self._backoff.failed(len(batch))
            log.warning("A batch of %d ran out of memory. Going on with half as many.", len(batch))
        self._end_batch()

    def _running(self) -> list[Branch]:
        return [branch for branch in self._batch if not branch.done]
