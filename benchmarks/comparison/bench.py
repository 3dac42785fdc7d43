"""Runs one workload on one engine, in a process of its own, and checks what comes back."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import psutil
from peers.job import Job, Outcome, shared_length

from comparison.engines import ENGINES, OURS, REFERENCE
from comparison.install import BENCHMARKS, Peers, variables
from comparison.results import Agreement
from comparison.workloads import Workload, make_job
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RowmillError
from rowmill.executors import loader
from rowmill.models.digest import text_digest


class Bench:
    def __init__(
        self, name: str, workload: Workload, peers: Peers, data: Path, threads: int
    ) -> None:
        self.name, self.workload, self.peers = name, workload, peers
        self.whole = make_job(workload, peers.checkpoint(workload.model), data, threads)

    def prepare(self, engine: str) -> None:
        """Everything that is done once, so that no timed round waits for it."""
        job = self.job(engine)
        self.peers.python(ENGINES[engine].environment)
        if engine == OURS:
            loader.prepare(EngineSettings(job.model))
        if self.workload.checked:
            self.answers(REFERENCE)
            if self._has_own_answers(engine):
                self.answers(engine)

    def job(self, engine: str) -> Job:
        model, rank = self.workload.model, self.workload.adapter_rank
        quantisation, form = self.workload.quantisation, ENGINES[engine].form
        path = (
            self.peers.gguf(model, quantisation)
            if quantisation
            else self.peers.converted(model, form)
        )
        server = self.peers.llama_program("llama-server") if engine == "llama.cpp" else None
        return replace(
            self.whole,
            model=str(path),
            subset=self.workload.subsets.get(engine),
            adapter=str(self.peers.adapter(model, rank)) if rank else None,
            program=server and str(server),
        )

    def run(self, engine: str, job: Job, time_limit: float | None = None) -> Outcome:
        """Raises subprocess.TimeoutExpired past the limit, which counts loading too."""
        python = self.peers.python(ENGINES[engine].environment)
        paths = [str(BENCHMARKS), *([os.environ.get("PYTHONPATH", "")] if engine == OURS else [])]
        environment = variables() | {"PYTHONPATH": os.pathsep.join(paths)}
        log_path = self.peers.log(f"{self.name}-{engine}")
        with tempfile.TemporaryDirectory() as folder, log_path.open("w") as log:
            source, target = Path(folder, "job.json"), Path(folder, "outcome.json")
            source.write_text(json.dumps(asdict(job)))
            module = f"peers.{ENGINES[engine].runner}"
            command = [str(python), "-m", module, str(source), str(target)]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=folder)
            try:
                process.wait(time_limit)
            finally:
                _end(process)
            if process.returncode:
                raise RowmillError(f"{engine} failed on {self.name}. See {log_path}.")
            outcome = Outcome(**json.loads(target.read_text()))
        if problem := incomplete(job, outcome):
            raise RowmillError(f"{engine} gave {problem} on {self.name}, so its time is void.")
        return outcome

    def answers(self, engine: str) -> Outcome:
        """An engine's answers to the whole workload, computed once and kept."""
        job = replace(self.job(engine), subset=None)
        key = text_digest(self.workload.model, repr((job.prompts, job.new_tokens, job.label_ids)))
        path = self.peers.folder / "answers" / f"{self.name}-{engine}-{key[:12]}.json"
        if not path.exists():
            print(f"answers of {engine} to {self.name} ...", file=sys.stderr, flush=True)
            outcome = self.run(engine, job)
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".partial").write_text(json.dumps(asdict(outcome)))
            path.with_suffix(".partial").replace(path)
        return Outcome(**json.loads(path.read_text()))

    def agreement(self, engine: str, outcome: Outcome) -> Agreement | None:
        if not self.workload.checked:
            return None
        if self._has_own_answers(engine):
            outcome = self.answers(engine)
        return agreement(outcome, self.answers(REFERENCE))

    def _has_own_answers(self, engine: str) -> bool:
        """A subset is too few labels to say whether a quantised peer keeps 97% of them."""
        quantised = ENGINES[engine].form is not None
        return bool(self.workload.labels) and engine in self.workload.subsets and quantised


def incomplete(job: Job, outcome: Outcome) -> str | None:
    """An engine that did less than the work would look faster than it is."""
    wanted = len(outcome.rows) * job.n
    given = len(outcome.labels if job.labels else outcome.outputs)
    if given != wanted or (job.subset is None and len(outcome.rows) != len(job.prompts)):
        return f"{given} answers for {len(job.prompts) * job.n}"
    if any(len(tokens) != job.new_tokens for tokens in outcome.outputs):
        return f"an answer that is not {job.new_tokens} tokens long"
    if job.n > 1 and len({tuple(tokens) for tokens in outcome.outputs}) <= job.n // 2:
        return "mostly the same sample"
    return None


def agreement(outcome: Outcome, reference: Outcome) -> Agreement:
    """Equal labels, or each greedy answer's tokens up to the first that differs."""
    if outcome.labels:
        right = dict(zip(reference.rows, reference.labels, strict=True))
        pairs = zip(outcome.rows, outcome.labels, strict=True)
        return Agreement(sum(label == right[row] for row, label in pairs), len(outcome.rows))
    wanted = dict(zip(reference.rows, reference.outputs, strict=True))
    answers = zip(outcome.rows, outcome.outputs, strict=True)
    same = sum(shared_length(tokens, wanted[row]) for row, tokens in answers)
    return Agreement(same, sum(map(len, outcome.outputs)))


def _end(process: "subprocess.Popen[bytes]") -> None:
    """A runner that is cut short must not leave its server to slow the next one."""
    if process.poll() is None:
        runner = psutil.Process(process.pid)
        for member in [*runner.children(recursive=True), runner]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
