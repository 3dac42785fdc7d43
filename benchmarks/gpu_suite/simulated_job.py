"""Runs one job on simulated GPUs: python -m gpu_suite.simulated_job ORDER, a file of JSON.

It prints the job's figures as JSON. This file also runs on release 7198a0a.
"""

import importlib
import importlib.util
import json
import sys
import time
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Card:
    """A model on a GPU. Weights are counted as values, each of two bytes."""

    bytes_per_second: float
    ops_per_second: float
    body: int  # weights that every token meets
    tail: int  # those that only the tokens with logits meet
    head: int
    token_bytes: int  # of the cache
    pair_ops: int  # for a query and a key

    def seconds(self, step: Any, scored: bool) -> tuple[float, float]:
        """The floor of a step's layers, and that of its head. Padding earns no time."""
        tokens, outputs, tables = len(step.tokens), len(step.outputs), step.page_tables
        lengths = step.positions[step.starts[1:] - 1] + 1
        shared = 16 * int((tables == tables[0]).all(axis=0).argmin())
        cached = int(lengths.sum()) - shared * (len(lengths) - 1)
        pairs = int(step.positions.sum()) + tokens
        layers = self._part(
            2 * (self.body + self.tail), 2 * (tokens * self.body + outputs * self.tail)
        )
        attention = self._part(cached * self.token_bytes, pairs * self.pair_ops)
        head = 0.0 if scored or not outputs else self._part(2 * self.head, 2 * outputs * self.head)
        return layers + attention, head

    def _part(self, read: float, ops: float) -> float:
        return max(read / self.bytes_per_second, ops / self.ops_per_second)


@dataclass(frozen=True)
class Simulation:
    card: Card
    scored: bool  # the job scores labels, and so needs only a few rows of the head
    end_token: int
    end_chance: float  # at each token
    figures: str  # written when the engine closes


def load(order: dict[str, Any], settings: Any) -> Any:
    """Runs in the worker, so that the coordinator imports no PyTorch."""
    from gpu_suite.simulated import load_simulated

    return load_simulated(Simulation(**order | {"card": Card(**order["card"])}), settings)


def main(order: dict[str, Any]) -> None:
    import rowmill
    from gpu_suite import simulated_job  # a worker cannot import a function of __main__
    from rowmill.interpreter import tune_for_rows

    released = importlib.util.find_spec("rowmill.executors") is None
    launch = importlib.import_module("rowmill.jobs.crew" if released else "rowmill.planning.launch")
    spec, loader = launch.WorkerSpec, partial(simulated_job.load, order["simulation"])
    launch.WorkerSpec = lambda settings, _, *rest: spec(settings, loader, *rest)
    tune_for_rows()  # as the command does
    run, began = rowmill.run, time.process_time()
    report = run(**order["job"])
    figures = {name: report[name] for name in ("rows", "failed_rows", "output_tokens")}
    figures["lost"] = sum(worker["lost"] for worker in report["workers"])
    figures["job seconds"] = report["inference_seconds"]
    print(json.dumps(figures | {"coordinator seconds": time.process_time() - began}))


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:  # noqa: PTH123
        main(json.load(file))
