"""The options that the entry points share, each under the name of its flag."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from rowmill.checks import check_integer, check_number
from rowmill.declarations import declared, flag, from_keywords, option, path
from rowmill.engine.request import Sample, Sampling
from rowmill.engine.settings import BACKENDS, DEFAULT_MODEL, PRECISIONS, EngineSettings, Use
from rowmill.errors import RefusedError
from rowmill.models.hub import with_revision
from rowmill.sizes import parse_size

NEW_TOKENS = 256
SAMPLE_ROWS = 48
PICKS = ("first", "logprob", "vote")
MAX_CONCURRENCY = 512
_LOADING = ("revision", "precision", "backend", "adapter", "mock", "ray")

Pick = str | Callable[[Sample], float]

_input = partial(option, group="input")
_reading = partial(option, group="reading")  # a job's identity holds what the reader settled
_output = partial(option, group="output")
_task = partial(option, group="task", identity=True)
_generation = partial(option, group="generation", identity=True)
_library = partial(option, group="library")  # in `LLM` alone
_embedding = partial(option, group="embedding", identity=True)
_model = partial(option, group="model")
_saving = partial(option, group="saving")
_endpoint = partial(option, group="endpoint")
_workers = partial(option, group="workers")


def _any(text: str) -> str:
    """For an option that Python callers may give as something other than text."""
    return text


@dataclass(frozen=True, kw_only=True)
class Options:
    """Make one with `of`, which checks it."""

    named: frozenset[str] = frozenset()  # those that the user gave
    descriptions: tuple[Any, ...] = ()  # of the labels, where Python gives those as a dict
    embed: bool = False  # the job is that of `rowmill embed`

    sample: int | None = _input(
        None, int, "N", "N generated reviews in place of an input (default: 48)", bare=SAMPLE_ROWS
    )
    limit: int | None = _input(None, int, "N", "only the first N rows", identity=True)
    embedding_model: str | None = _input(
        None, path, "MODEL", "finds passages in documents; none matches words alone", identity=True
    )
    format: str | None = _reading(
        None, str, "F", "jsonl, json, csv, tsv, xlsx, parquet or txt (default: by the extension)"
    )
    encoding: str | None = _reading(None, str, "E", "such as utf-8 or cp1252 (default: detected)")
    delimiter: str | None = _reading(None, str, "C", "between a table's cells (default: detected)")
    header_row: int | None = _reading(None, int, "N", "the header's line, from 1; 0 for none")
    sheet: str | None = _reading(None, _any, "NAME", "of a workbook")

    output_prefix: str = _output("", str, "P", "goes before the added fields", identity=True)
    report: str | None = _output(None, path, "F", "write the run's figures to F, as JSON")
    strict: bool = _output(False, bool, None, "refuse a file that has any bad row")
    restart: bool = _output(False, bool, None, "drop an unfinished job's progress")

    question: str | None = _task(None, str, "Q", "ask it of each row; rowmill writes the prompt")
    task: Any = _task(None, _any, "F", "several questions, as YAML or JSON", identity=False)
    examples: Any = _task(None, _any, "F", "rows whose answers are known", identity=False)
    show_prompt: bool = _output(False, bool, None, "print the first row's prompts, and stop")
    prompt: str | None = _task(None, str, "T", "your own prompt; {field} takes the row's value")
    prompt_file: str | None = _task(None, path, "F", "read the prompt from F", identity=False)
    system: str | None = _task(None, str, "T", "the system message")
    raw: bool = _task(False, bool, None, "skip the chat template")
    text_field: str | None = _task(
        None, str, "F", "the text's field (default: review, or with a question the only one)"
    )
    labels: tuple[str, ...] = _task((), str, "LABEL", "the answers to choose from", many=True)
    label_mode: str = _task(
        "score", str, None, "score the labels, or generate text", choices=("score", "generate")
    )
    label_field: str = _task("label", str, "F", "the true label, for accuracy", identity=False)
    schema: Any = _task(None, Path, "F", "confine the output to the JSON Schema in F")
    thinking: str | None = _task(
        None, _any, None, "for models that have the switch", choices=("on", "off")
    )
    max_input_tokens: int | None = _task(
        None, int, "N", "the longest prompt; past it, text is left out"
    )
    n: int = _task(1, int, "N", "samples for each row; needs --temperature")
    pick: Pick = _task("first", _any, None, "which sample becomes llm_output", choices=PICKS)

    max_new_tokens: int | None = _generation(
        None, int, "N", "default: 256; for labels 8, and in `ask` 1024"
    )
    min_new_tokens: int = _generation(0, int, "N", "allow no end token before N tokens")
    temperature: float = _generation(0.0, float, "T", "default: 0, the likeliest token")
    top_p: float = _generation(1.0, float, "P", "draw among the likeliest tokens that sum to P")
    top_k: int = _generation(0, int, "K", "draw among the K likeliest tokens")
    repetition_penalty: float = _generation(1.0, float, "R", "above 1 discourages repeats")
    stop: tuple[str, ...] = _generation((), str, "TEXT", "end the output before TEXT", many=True)
    seed: int = _generation(0, int, "N", "default: 0")
    logprobs: int | None = _library(None, int, "N", "alternatives to report for each token")
    ignore_eos: bool = _library(False, bool, None, "go on past end tokens")

    prompt_name: str | None = _embedding(
        None, str, "NAME", "one of the model's own prompts, such as query; it goes before each text"
    )

    model: str = _model(
        DEFAULT_MODEL,
        path,
        "MODEL",
        "a Hub id, a folder, a .gguf file, OWNER/REPO:QUANT or ollama:NAME",
        identity=True,
    )
    revision: str | None = _model(None, str, "R", "the model's commit, tag or branch on the Hub")
    devices: tuple[str, ...] | None = _model(
        None, str, "D", "cpu or cuda:N, a worker each (default: every GPU, else cpu)", many=True
    )
    threads: int | None = _model(None, int, "N", "for each CPU worker (default: its share)")
    cache_memory: int | str | None = _model(None, parse_size, "SIZE", "a worker's most KV cache")
    precision: str | None = _model(
        None, str, None, "default: int8 on a CPU, else 16 bits", choices=PRECISIONS, identity=True
    )
    backend: str | None = _model(
        None, str, None, "default: the fastest that can run it", choices=BACKENDS, identity=True
    )
    adapter: str | None = _model(
        None, path, "PATH", "a LoRA adapter (folder or Hub id) to merge", identity=True
    )
    batch_size: int | None = _model(None, int, "N", "most sequences in flight on a worker")

    reuse: str | None = _saving(None, path, "F", "keep answers in F, and take those that it has")
    proxy: str | None = _saving(
        None, path, "MODEL", "a cheap model answers the rows that it can be trusted with"
    )
    agreement: float = _saving(
        0.95, float, "P", "with --proxy, the least share of answers that equal --model's"
    )

    url: str | None = _endpoint(None, str, "URL", "an OpenAI-compatible server that has --model")
    api_key: str | None = _endpoint(None, str, "KEY", "for --url (default: $ROWMILL_URL_KEY)")
    concurrency: int = _endpoint(16, int, "N", "most requests in flight at --url")

    mock: bool = _workers(False, bool, None, "answer by keywords, with no model", identity=True)
    ray: str | None = _workers(None, str, "ADDRESS", "use Ray: auto, local or an address")
    workers: int | None = _workers(None, int, "N", "how many workers, with --ray")
    timeout: float = _workers(600.0, float, "S", "the longest wait for a worker's step, or --url")

    @classmethod
    def of(
        cls,
        keywords: Mapping[str, Any],
        known: Collection[str] | None = None,
        complaint: str = "A job has no setting",
    ) -> Self:
        """None stands for an option that was not given. `known` is by default those of a job."""
        if isinstance(thinking := keywords.get("thinking"), bool):
            keywords = {**keywords, "thinking": "on" if thinking else "off"}
        values = from_keywords(cls, keywords, JOB if known is None else known, complaint)
        labels = keywords.get("labels")
        descriptions = tuple(labels.values()) if isinstance(labels, Mapping) else ()
        options = cls(named=frozenset(values), descriptions=descriptions, **values)
        if options.revision is not None:
            options = replace(options, model=with_revision(options.model, options.revision))
        if any(isinstance(text, str) for text in descriptions) and options.question is None:
            raise RefusedError(
                "Your own prompt is used as typed, so the model would not see the labels' "
                "descriptions. Put them in the prompt, or give a question in its place."
            )
        for name, value in options.given("sample", "limit", "max_input_tokens", "workers").items():
            check_integer(flag(name), value, 1)
        check_integer("min_new_tokens", options.min_new_tokens, 0)
        check_number("--timeout", options.timeout, 0.01, 1e9)
        if len(asked := list(options.given("prompt", "prompt_file", "question", "task"))) > 1:
            raise RefusedError(f"Give {flag(asked[0])} or {flag(asked[1])}, not both.")
        if options.workers is not None and options.ray is None:
            raise RefusedError(
                "--workers counts the workers on a Ray cluster, so it needs --ray. On this "
                "machine, name a device for each worker, as in --devices cpu cpu."
            )
        options._check_endpoint()
        return options

    def _check_endpoint(self) -> None:
        check_integer("--concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        if self.url is None:
            for name in self.given(*group("endpoint")):
                raise RefusedError(f"{flag(name)} needs --url.")
            return
        placing = () if self.proxy else ("devices", "threads", "cache_memory", "batch_size")
        for name in self.given(*_LOADING, *placing):
            raise RefusedError(f"{flag(name)} is for a model that rowmill runs, not one at --url.")
        for name in self.given("max_input_tokens", "prompt_name"):
            raise RefusedError(
                f"{flag(name)} needs the model's own files, which --url does not give. Leave it "
                "out, and shorten or prefix the texts themselves."
            )

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these options that the user gave, with their values."""
        return {name: getattr(self, name) for name in names if name in self.named}

    def sampling(self, new_tokens: int = NEW_TOKENS) -> Sampling:
        """`schema` must be JSON text by now."""
        values = {name: getattr(self, name) for name in (*SAMPLING, "schema", *group("library"))}
        if self.max_new_tokens is None:
            values["max_new_tokens"] = max(new_tokens, self.min_new_tokens)
        check_integer("max_new_tokens", values["max_new_tokens"], 1)
        return Sampling(**values)

    def engine_settings(self, use: Use = "job") -> EngineSettings:
        """The device is left at its default: `executors.placement.replicas` sets each replica's."""
        values = {
            name: getattr(self, name)
            for name in group("model")
            if name not in ("devices", "revision")
        }
        if self.cache_memory is not None:
            values["cache_memory"] = parse_size(self.cache_memory)
        return EngineSettings(**values, use=use)


def group(*groups: str) -> tuple[str, ...]:
    """The names of the options in these groups."""
    return tuple(name for name, each in declared(Options).items() if each.group in groups)


JOB = group(
    "input", "reading", "output", "task", "generation", "model", "saving", "endpoint", "workers"
)
SAMPLING = (*group("generation"), "n")
