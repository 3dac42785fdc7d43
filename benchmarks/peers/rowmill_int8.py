"""rowmill on the CPU, at its defaults."""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import rowmill
from peers.job import Job, Outcome, Tokens, peak_bytes, serve, timed

PROJECT = Path(__file__).parents[2] / "pyproject.toml"
VERSION = tomllib.loads(PROJECT.read_text("utf-8"))["project"]["version"]


def write_input(job: Job, folder: str) -> Path:
    path = Path(folder, "in.jsonl")
    path.write_text("".join(json.dumps(job.file.rows[row]) + "\n" for row in job.rows()))
    return path


def read_labels(path: Path) -> list[str | None]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)["predicted_label"] for line in lines]


def classify(job: Job) -> Outcome:
    """A whole job, with its worker process and its journal."""
    with tempfile.TemporaryDirectory() as folder:
        output, report_path = Path(folder, "out.jsonl"), Path(folder, "report.json")
        rowmill.run(
            write_input(job, folder),
            output,
            model=job.model,
            devices=["cpu"],
            threads=job.threads,
            system=job.file.system,
            prompt=job.file.prompt,
            labels=job.labels,
            report=report_path,
        )
        report, labels = json.loads(report_path.read_text()), read_labels(output)
    if report["prompt_tokens"] != sum(len(job.prompts[row]) for row in job.rows()):
        raise RuntimeError("rowmill's prompts are not those that the peers get.")
    return Outcome(
        report["inference_seconds"],
        job.rows(),
        f"{VERSION}, {report['backend']}",
        peak_bytes(),
        labels=labels,
        computed_prompt_tokens=report["computed_prompt_tokens"],
    )


def start(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.jsonl")
        command = [sys.executable, "-m", "rowmill", "run", write_input(job, folder), "-o", output]
        command += ["--model", job.model, "--devices", "cpu", "--threads", str(job.threads)]
        _, seconds = timed(lambda: subprocess.run(command, check=True))
        labels = read_labels(output)
    return Outcome(seconds, job.rows(), VERSION, peak_bytes(own=False), labels=labels)


def generate(job: Job) -> tuple[list[Tokens], float]:
    options = {"raw": True, "ignore_eos": True, "temperature": job.temperature}
    with rowmill.LLM(job.model, devices=["cpu"], threads=job.threads) as llm:
        llm.generate([job.prompts[0][-4:]], max_new_tokens=2, **options)
        results, seconds = timed(
            lambda: llm.generate(job.prompts, max_new_tokens=job.new_tokens, n=job.n, **options)
        )
    samples = results[0].samples if job.n > 1 else results
    return [list(sample.token_ids) for sample in samples], seconds


def generate_with_adapter(job: Job) -> tuple[list[Tokens], float]:
    """As the server runs an adapter. `LLM` would merge it, which costs nothing."""
    from rowmill.engine.request import Request, Sampling
    from rowmill.engine.settings import EngineSettings
    from rowmill.executors.loader import load_engine

    adapters = {"adapter": job.adapter}
    engine = load_engine(
        EngineSettings(job.model, threads=job.threads, adapters=adapters, use="library")
    )

    def complete(prompt: Tokens, new: int, n: int) -> list[Tokens]:
        sampling = Sampling(new, temperature=job.temperature, n=n, ignore_eos=True)
        engine.add(Request(0, tuple(prompt), sampling, adapter="adapter"))
        events = []
        while engine.busy:
            events += engine.step()
        return [list(sample.token_ids) for sample in events[-1].samples]

    try:
        complete(job.prompts[0][-4:], 2, 1)
        return timed(lambda: complete(job.prompts[0], job.new_tokens, job.n))
    finally:
        engine.close()


def run(job: Job) -> Outcome:
    if job.file:
        return classify(job) if job.kind == "classify" else start(job)
    outputs, seconds = generate_with_adapter(job) if job.adapter else generate(job)
    return Outcome(seconds, job.rows(), VERSION, peak_bytes(), outputs=outputs)


if __name__ == "__main__":
    serve(run)
