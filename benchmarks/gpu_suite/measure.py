"""Times one engine on one model: measure.py DEVICE MODEL ENGINE OUTPUT, or --check DEVICE."""

import gc
import json
import statistics
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_suite.report import Measurement
from gpu_suite.workloads import Case, cases
from rowmill.errors import RefusedError
from rowmill.executors.devices import choose_devices

if TYPE_CHECKING:
    from gpu_suite.engines import Outcome, Run

ROUNDS = 3
ENOUGH_SECONDS = 2.0  # no new round starts after this
WARM_TOKENS = 4


def timed_rounds(run: "Run", case: Case) -> list[tuple[float, "Outcome"]]:
    """An outcome is token ids on the host, so the device has finished when the clock stops."""
    wanted = case.wanted(case.new_tokens)
    # Ragged work has steps of many sizes, and each size's graph is captured as it occurs.
    run(case.prompts(seed=0), wanted if case.ragged else case.wanted(WARM_TOKENS))
    rounds: list[tuple[float, Outcome]] = []
    while len(rounds) < ROUNDS and sum(seconds for seconds, _ in rounds) < ENOUGH_SECONDS:
        prompts = case.prompts(seed=1 + len(rounds))
        started = time.perf_counter()
        outcome = run(prompts, wanted)
        rounds.append((time.perf_counter() - started, outcome))
        if list(map(len, outcome.outputs)) != [count for count in wanted for _ in range(case.n)]:
            raise RuntimeError(f"{case.name} did not get exactly the new tokens that it asked for")
    return rounds


def measure(device: str, model: str, engine: str, output: Path) -> int:
    import torch

    from gpu_suite.engines import CONTESTANTS

    hardware, bandwidth = "CPU", None
    if device != "cpu":
        card = torch.cuda.get_device_properties(device)
        # The clock is in kHz, and the memory moves the bus's width twice a tick.
        hardware, bandwidth = card.name, 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
    contestant, failures = CONTESTANTS[engine](model, device), 0
    for case in cases(model):
        gc.collect()
        torch.cuda.empty_cache()
        try:
            with contestant.ready(case) as run:
                rounds = timed_rounds(run, case)
        except RuntimeError:
            traceback.print_exc()
            failures += 1
            continue
        rates = [rate for _, outcome in rounds if (rate := outcome.decode_bytes_per_second)]
        comparable = not case.temperature and not case.scored
        measurement = Measurement(
            model=model,
            case=case.name,
            engine=engine,
            setup=f"{contestant.description}, PyTorch {torch.__version__}, {hardware}",
            seconds=[seconds for seconds, _ in rounds],
            first_tokens=[tokens[0] for tokens in rounds[0][1].outputs] if comparable else [],
            decode_bytes_per_second=statistics.median(rates) if rates else None,
            rated_bytes_per_second=bandwidth,
        )
        with output.open("a", encoding="utf-8") as file:
            print(json.dumps(asdict(measurement)), file=file)
        print(f"{model}, {engine}, {case.name}: {measurement.median:.3f} s", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    if sys.argv[1] != "--check":
        sys.exit(measure(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4])))
    try:
        choose_devices(sys.argv[2:])
    except RefusedError as error:
        sys.exit(f"{error} To check this command on the CPU, add --tiny.")
