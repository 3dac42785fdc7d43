"""A real engine over a model that a test scripts."""

from collections import Counter
from dataclasses import replace

import numpy as np

from rowmill.backends.protocol import Shape
from rowmill.backends.sampling import choose, probe
from rowmill.backends.step import AnswerBatch, Draw, Edits, Probe
from rowmill.engine.engine import Engine
from rowmill.engine.generation import uniform
from rowmill.engine.request import Result
from rowmill.engine.settings import EngineSettings
from rowmill.errors import DeviceMemoryError

JUNK = -7  # what a failed step leaves in its slots


class ScriptedBackend:
    """Its logits are `logits(adapter, tokens)`, and it checks the cache as it goes.

    It has two layers. The first caches a token, and the second a hash of all the tokens up to it,
    so a slot that was filled for another prefix, or never, fails the step.
    """

    description = "scripted"
    precision = "float32"
    favours_decoding = False

    def __init__(self, logits, *, pages, page_size, overlaps, memory_tokens):
        self.logits = logits
        self.page_size = page_size
        self.page_bytes = 16 * page_size
        self.overlaps = overlaps
        self.memory_tokens = memory_tokens  # a larger step runs out of memory
        self.steps = []
        self._cache = np.full((pages * page_size, 2), JUNK, np.int64)
        self._answers = []

    def open_cache(self, limit_bytes, step_tokens, sequences):
        return len(self._cache) // self.page_size

    def run(self, step):
        answers = self._answer(self.forward(step), step.queries, {})
        return lambda: answers

    def start(self, step):
        assert self.overlaps
        logits = self.forward(step)

        def ask(batch):
            queries = [
                replace(query, uniform=uniform) if isinstance(query, Draw) else query
                for query, uniform in zip(batch.queries, batch.uniforms, strict=True)
            ]
            answers = self._answer(logits, queries, batch.histories)
            tokens, logprobs = ([getattr(a, n, 0) for a in answers] for n in ("token", "logprob"))
            others = {r: a for r, a in enumerate(answers) if getattr(a, "alternatives", True)}
            return lambda: AnswerBatch(tokens, logprobs, others)

        return ask

    def forward(self, step):
        """The logits of its outputs."""
        tokens = step.tokens
        if step.carried is not None:
            chosen = [self._answers[index].token for index in step.carried]
            tokens = [*chosen, *tokens[len(chosen) :]]
        seen = [  # for each sequence, the slots of all its positions
            self._slots(table)[: step.positions[stop - 1] + 1]
            for table, stop in zip(step.page_tables, step.starts[1:], strict=True)
        ]
        counts = np.diff(step.starts)
        written = np.concatenate([s[-count:] for s, count in zip(seen, counts, strict=True)])
        assert len({*written, *step.copy_to}) == len(written) + len(step.copy_to)
        assert not set(step.copy_from) & set(step.copy_to)
        if len(tokens) > self.memory_tokens:
            self._cache[written] = JUNK
            raise DeviceMemoryError("scripted")

        self._write(step, 0, written, tokens)
        texts = [tuple(self._cache[slots, 0].tolist()) for slots in seen]
        adapters = step.adapters.tolist()
        hashes = [prefix_hashes(a, text) for a, text in zip(adapters, texts, strict=True)]
        new = [h for row, count in zip(hashes, counts, strict=True) for h in row[-count:]]
        self._write(step, 1, written, new)
        assert [self._cache[slots, 1].tolist() for slots in seen] == hashes

        owners = np.searchsorted(step.starts, step.outputs, side="right") - 1
        ends = step.positions[step.outputs] + 1
        self.steps.append(step)
        return [
            np.asarray(self.logits(adapters[owner], texts[owner][:end]), np.float32)
            for owner, end in zip(owners, ends, strict=True)
        ]

    def _answer(self, logits, queries, histories):
        self._answers = [
            answer(row, penalised(query, row, histories[at]) if at in histories else query)
            for at, (row, query) in enumerate(zip(logits, queries, strict=True))
        ]
        return self._answers

    def read_pages(self, pages, tokens):
        data = self._cache[self._slots(pages)]
        data[tokens:] = 0
        return data.tobytes()

    def write_pages(self, pages, data):
        self._cache[self._slots(pages)] = np.frombuffer(data, np.int64).reshape(-1, 2)

    def close(self):
        self.steps.clear()

    def _slots(self, pages):
        return (np.asarray(pages)[:, None] * self.page_size + np.arange(self.page_size)).ravel()

    def _write(self, step, layer, slots, values):
        self._cache[slots, layer] = values
        self._cache[step.copy_to, layer] = self._cache[step.copy_from, layer]


def prefix_hashes(adapter, tokens):
    value = adapter
    return [value := hash((value, token)) for token in tokens]


def penalised(draw, logits, history):
    """The Draw with its penalties as edits, as a backend that does not overlap gets them."""
    edits = draw.edits or Edits(None, 1.0, np.zeros(0, np.int32), np.zeros(0, np.float32), None)
    bias = np.zeros(len(logits), np.float32)
    bias[edits.biased] = edits.bias
    for token, count in Counter(history.tokens[history.prompt :]).items():
        bias[token] -= history.presence + history.frequency * count
    seen, every = np.unique(history.tokens), np.arange(len(logits))
    return replace(draw, edits=Edits(seen, history.repetition, every, bias, edits.allowed))


def answer(logits, query):
    if isinstance(query, Probe):
        return probe(logits, query)
    return choose(logits, query)


def expected_samples(model, request, adapter=0, end_token=None):
    """Each sample's tokens, from one whole pass for each token and no cache."""
    s, samples = request.sampling, []
    for sample in range(s.n):
        made = []
        while len(made) < s.max_new_tokens and (s.ignore_eos or end_token not in made):
            logits = model(adapter, (*request.prompt, *made)).astype(np.float32)
            draw = Draw(s.temperature, uniform=uniform(s.seed, request.row, sample, len(made)))
            made.append(answer(logits, draw).token)
        samples.append(tuple(made))
    return samples


def chaotic(vocabulary):
    """A model whose logits depend on the adapter and on every token."""

    def logits(adapter, tokens):
        return np.random.default_rng([adapter, len(tokens), *tokens]).normal(size=vocabulary)

    return logits


def emitting(script, *, after, vocabulary):
    """A model that prefers the tokens of `script` in turn, after a prompt of `after` tokens."""

    def logits(adapter, tokens):
        row = np.zeros(vocabulary)
        row[script[min(len(tokens) - after, len(script) - 1)]] = 20
        return row

    return logits


def scripted_engine(
    logits,
    *,
    vocabulary,
    pages=2048,
    page_size=2,
    overlaps=False,
    memory_tokens=10**9,
    context=4096,
    end_tokens=(),
    tokenizer=None,
    adapters=(),
    **settings,
):
    backend = ScriptedBackend(
        logits, pages=pages, page_size=page_size, overlaps=overlaps, memory_tokens=memory_tokens
    )
    return Engine(
        backend,
        Shape(2, 1, 1, 1, 1, vocabulary, context),
        end_tokens=end_tokens,
        settings=EngineSettings(**settings),
        tokenizer=tokenizer,
        adapters=adapters,
    )


def events_of(engine, requests=()):
    """Add the requests, and step until nothing is left."""
    for request in requests:
        engine.add(request)
    events = []
    for _ in range(20_000):
        if not engine.busy:
            return events
        events += engine.step()
    raise AssertionError("the engine never finished")


def results_of(engine, requests=()):
    """Their results, by id."""
    return sorted(
        (event for event in events_of(engine, requests) if isinstance(event, Result)),
        key=lambda result: result.id,
    )
