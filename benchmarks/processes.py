"""Runs a whole rowmill command, and measures its time and the memory of its processes."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Timing:
    rows: int
    seconds: float  # from command to exit
    cpu_seconds: float  # over all processes
    megabytes: float  # the peak of the largest process

    def __str__(self) -> str:
        return (
            f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} s of CPU, "
            f"{self.rows / self.seconds:7,.0f} rows/s, {self.megabytes:4.0f} MB"
        )


@contextmanager
def running(*words: object, env: Mapping[str, str] | None = None) -> Iterator[psutil.Popen]:
    """Starts `rowmill WORDS` for the block to watch. Its messages are shown only if it fails.

    Error rows are a failure too, since a job that leaves out work would look faster than it is.
    """
    command = [sys.executable, "-m", "rowmill", *map(str, words)]
    with tempfile.TemporaryFile() as messages:
        process = psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=messages)
        yield process
        if status := process.wait():
            messages.seek(0)
            said = messages.read().decode("utf-8", "replace")
            raise SystemExit(f"rowmill {words[0]} ended with status {status}:\n{said}")


def time_job(source: Path, output: Path, rows: int, *flags: str) -> Timing:
    peak, cpu = 0, dict[int, float]()
    started = time.perf_counter()
    with running("run", source, "-o", output, *flags) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                for process in (job, *job.children(recursive=True)):
                    peak = max(peak, process.memory_info().rss)
                    times = process.cpu_times()
                    cpu[process.pid] = times.user + times.system
            with suppress(psutil.TimeoutExpired):
                job.wait(0.1)
        seconds = time.perf_counter() - started
    return Timing(rows, seconds, sum(cpu.values()), peak / 1e6)


def sum_of_peaks(command: psutil.Popen, poll_seconds: float) -> int:
    """Waits for the command, and adds up the peak resident bytes of it and of its workers."""
    peaks: dict[int, int] = {}
    while command.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in (command, *command.children(recursive=True)):
                peaks[process.pid] = max(peaks.get(process.pid, 0), _resident_peak(process))
        time.sleep(poll_seconds)
    return sum(peaks.values())


def _resident_peak(process: psutil.Process) -> int:
    """The system's own high-water mark where it keeps one, and else the size of this moment."""
    if sys.platform == "linux":
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))
    memory = process.memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
