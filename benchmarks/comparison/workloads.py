"""The workloads of workloads.json, and their prompts. Every engine gets the same token ids."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peers.job import FileJob, Job

from comparison.engines import ENGINES
from rowmill.errors import RefusedError
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer

_WHO_RUNS = ("engines", "subsets", "skipped")  # not inherited through "like"


@dataclass(frozen=True)
class Workload:
    kind: str
    title: str
    model: str
    engines: Sequence[str] = tuple(ENGINES)
    subsets: Mapping[str, int] = field(default_factory=dict)  # about how many prompts to time
    skipped: Mapping[str, str] = field(default_factory=dict)  # why an engine is not run
    input: str = ""
    requests: int | None = None  # only the first of the rows or questions
    document: str = ""
    document_chars: int | None = None
    questions: Sequence[str] = ()
    system: str = ""
    prompt: str = ""
    prompt_tokens: int | None = None
    labels: Sequence[str] = ()
    new_tokens: int = 1
    n: int = 1
    temperature: float = 0.0
    adapter_rank: int | None = None
    quantisation: str = ""  # every engine then runs the same GGUF file
    checked: bool = False  # whether its answers are compared with fp32's


def read_workloads() -> dict[str, Workload]:
    path = Path(__file__).parents[1] / "workloads.json"
    entries: dict[str, dict[str, Any]] = json.loads(path.read_text("utf-8"))
    workloads = {}
    for name, entry in entries.items():
        base = entries[entry.pop("like")] if "like" in entry else {}
        inherited = {k: v for k, v in base.items() if k not in (*_WHO_RUNS, "checked")}
        workloads[name] = Workload(**inherited | entry)
    return workloads


def make_job(workload: Workload, checkpoint: Path, data: Path, threads: int) -> Job:
    """The whole workload, on the checkpoint as it is."""
    tokenizer = Tokenizer(checkpoint)
    encoder = PromptEncoder(tokenizer)
    file = None
    if workload.kind in ("classify", "start"):
        file = FileJob(_rows(workload, data), workload.system, workload.prompt)
        texts = [workload.prompt.format_map(row) for row in file.rows]
        prompts = [list(encoder.encode(text, system=workload.system).ids) for text in texts]
    elif workload.kind == "concurrent":
        prompts = [tokenizer.encode(str(row["review"])) for row in _rows(workload, data)]
    elif workload.kind == "samples":
        prompts = [tokenizer.encode(_read(data / workload.document))[: workload.prompt_tokens]]
    elif workload.kind == "document":
        document = _read(data / workload.document)[: workload.document_chars]
        questions = workload.questions[: workload.requests]
        texts = [workload.prompt.format(document=document, question=one) for one in questions]
        prompts = [list(encoder.encode(text).ids) for text in texts]
    else:
        prompts = [tokenizer.encode(workload.prompt)]
    return Job(
        workload.kind,
        str(checkpoint),
        prompts,
        new_tokens=workload.new_tokens,
        n=workload.n,
        temperature=workload.temperature,
        labels=list(workload.labels),
        label_ids=[token for (token,) in map(tokenizer.encode, workload.labels)],
        file=file,
        threads=threads,
    )


def _rows(workload: Workload, data: Path) -> list[dict[str, object]]:
    lines = _read(data / workload.input).split("\n")
    return [json.loads(line) for line in lines if line.strip()][: workload.requests]


def _read(path: Path) -> str:
    if not path.is_file():
        raise RefusedError(f"{path} does not exist. Name the folder that holds it with --data.")
    return path.read_text("utf-8-sig")
