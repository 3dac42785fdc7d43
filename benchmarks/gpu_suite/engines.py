"""The contestants. Each takes token ids, and gives back each sample's new tokens."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import transformers

from gpu_suite.models import CONFIGS, ModelWeights, random_model, transformers_config
from gpu_suite.workloads import LABELS, Case, Prompts, cases
from rowmill.backends.torch.backend import TorchBackend
from rowmill.backends.torch.devices import default_precision
from rowmill.backends.weights import Linear
from rowmill.engine.engine import Engine
from rowmill.engine.request import Request, Result, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.models.architectures import build_network

GENERATE_ROWS = 256  # in a length-sorted batch


@dataclass(frozen=True)
class Outcome:
    outputs: Prompts  # for each prompt, each of its samples
    decode_bytes_per_second: float | None = None  # of a lone sequence


Run = Callable[[Prompts, list[int]], Outcome]  # takes each prompt's number of new tokens


class Contestant(Protocol):
    description: str

    def ready(self, case: Case) -> AbstractContextManager[Run]:
        """Whatever is set up here is not timed."""


class Rowmill:
    def __init__(self, name: str, device: str) -> None:
        network, precision = build_network(CONFIGS[name]), default_precision(device)
        backend = TorchBackend(device, precision, None)
        source = ModelWeights(random_model(name, device))
        if device != "cpu":
            torch.cuda.synchronize(device)  # the backend reads on a stream of its own
        backend.load(network, source)
        if device != "cpu":
            torch.cuda.synchronize(device)
        del source
        settings = EngineSettings(device=device)
        self._engine = Engine(backend, network.shape, end_tokens=(), settings=settings)
        self.description = self._engine.description
        values = sum(w.inputs * w.outputs for w in network.weights if isinstance(w, Linear))
        self._weight_bytes = values * getattr(torch, precision).itemsize
        self._token_bytes = backend.page_bytes / backend.page_size

    @contextmanager
    def ready(self, case: Case) -> Iterator[Run]:
        def run(prompts: Prompts, wanted: list[int]) -> Outcome:
            labels = tuple((label,) for label in LABELS) if case.scored else ()
            for row, (prompt, new_tokens) in enumerate(zip(prompts, wanted, strict=True)):
                sampling = Sampling(new_tokens, temperature=case.temperature, n=case.n)
                self._engine.add(Request(row, tuple(prompt), sampling, labels, row))
            done: list[Result] = []
            while self._engine.busy:
                done += [event for event in self._engine.step() if isinstance(event, Result)]
            done.sort(key=lambda result: result.id)
            if error := next((result.error for result in done if result.error), None):
                raise RuntimeError(error)
            if case.scored:
                return Outcome([[LABELS[r.label_probs[1] > r.label_probs[0]]] for r in done])
            outputs = [list(sample.token_ids) for result in done for sample in result.samples]
            if len(outputs) > 1 or new_tokens == 1:
                return Outcome(outputs)
            read = self._weight_bytes + self._token_bytes * (len(prompts[0]) + new_tokens / 2)
            return Outcome(outputs, read * (new_tokens - 1) / done[0].decode_seconds)

        yield run


class Generate:
    def __init__(self, name: str, device: str) -> None:
        self._model = random_model(name, device)
        attention = self._model.config._attn_implementation
        self.description = f"Transformers {transformers.__version__} ({attention})"

    @contextmanager
    def ready(self, case: Case) -> Iterator[Run]:
        def run(prompts: Prompts, wanted: list[int]) -> Outcome:
            order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
            outputs: dict[int, Prompts] = {}
            for start in range(0, len(order), GENERATE_ROWS):
                rows = order[start : start + GENERATE_ROWS]
                width = len(prompts[rows[-1]])
                padded = [[0] * (width - len(prompts[row])) + prompts[row] for row in rows]
                ids = torch.tensor(padded, device=self._model.device)
                tokens = self._model.generate(
                    input_ids=ids,
                    attention_mask=(ids != 0).long(),
                    generation_config=_generation_config(case, max(wanted[row] for row in rows)),
                )
                by_row = tokens[:, width:].unflatten(0, (len(rows), case.n)).tolist()
                outputs.update(zip(rows, by_row, strict=True))
            return Outcome([own[: wanted[row]] for row in sorted(outputs) for own in outputs[row]])

        yield run


class GenerateBatch(Generate):
    """The loop of `generate_batch`, without the time to make its cache, graphs and thread."""

    @contextmanager
    def ready(self, case: Case) -> Iterator[Run]:
        from transformers.generation.continuous_batching.utils import WorkloadHints

        def run(prompts: Prompts, wanted: list[int]) -> Outcome:
            if case.ragged:
                pairs = zip(prompts, wanted, strict=True)
                ids = [manager.add_request(own, max_new_tokens=count) for own, count in pairs]
            else:
                ids = manager.add_requests(prompts, max_new_tokens=wanted[0])
            done: dict[str, list[int]] = {}
            while len(done) < len(prompts) * case.n:
                result = manager.get_result(timeout=1)
                if result is None and not manager.is_running():
                    raise RuntimeError("continuous batching stopped")
                if result is not None and result.error:
                    raise RuntimeError(result.error)
                if result is not None and result.is_finished():
                    done[result.request_id] = result.generated_tokens
            return Outcome([done.pop(name) for name in ids] + list(done.values()))

        # Left alone on the CPU, it would take most of the host's memory.
        small = (
            {"num_blocks": 80, "max_batch_tokens": 64} if self._model.device.type == "cpu" else {}
        )
        with self._model.continuous_batching_context_manager(
            generation_config=_generation_config(case, case.new_tokens),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**small),  # type: ignore[arg-type]
            workload_hints=WorkloadHints(
                max(case.lengths), case.new_tokens, len(case.lengths) * case.n
            ),
            timeout=5,
        ) as manager:
            attention = self._model.config._attn_implementation
            self.description = f"Transformers {transformers.__version__} ({attention})"
            yield run


class Vllm:
    """It makes random weights of its own, so its tokens are not compared with the others'."""

    def __init__(self, name: str, device: str) -> None:
        import vllm

        config, self._folder = transformers_config(name), tempfile.TemporaryDirectory()
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        config.save_pretrained(self._folder.name)
        self._llm = vllm.LLM(
            self._folder.name,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype=default_precision(device),
            max_model_len=max(max(case.lengths) + case.new_tokens for case in cases(name)),
            enable_prefix_caching=True,
        )
        self._settings = partial(vllm.SamplingParams, ignore_eos=True, detokenize=False)
        self.description = f"vLLM {vllm.__version__}"

    @contextmanager
    def ready(self, case: Case) -> Iterator[Run]:
        def run(prompts: Prompts, wanted: list[int]) -> Outcome:
            own = partial(self._settings, n=case.n, temperature=case.temperature)
            done = self._llm.generate(
                [{"prompt_token_ids": prompt} for prompt in prompts],
                [own(max_tokens=count) for count in wanted],
                use_tqdm=False,
            )
            return Outcome([list(sample.token_ids) for row in done for sample in row.outputs])

        yield run


def _generation_config(case: Case, new_tokens: int) -> Any:
    sampling = {"temperature": case.temperature, "top_k": 0} if case.temperature else {}
    return transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        max_new_tokens=new_tokens,
        do_sample=bool(sampling),
        num_return_sequences=case.n,
        pad_token_id=0,
        **sampling,
    )


CONTESTANTS: dict[str, Callable[[str, str], Contestant]] = {
    "rowmill": Rowmill,
    "generate_batch": GenerateBatch,
    "generate": Generate,
    "vllm": Vllm,
}
