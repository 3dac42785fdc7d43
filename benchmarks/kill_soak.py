"""Kills jobs of every kind at random moments, and checks that they resume with nothing lost.

    python benchmarks/kill_soak.py --kills 1000 [--seed N] [--disk FOLDER]

Each resumed output must have the bytes of an unbroken run's, with no other file left. --disk names
a folder on a small file system of its own, which is then filled at random moments too.
docs/benchmarks.md has the method.
"""

import argparse
import errno
import itertools
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from kill_soak_jobs import FORMATS, Kind, kinds
from live_server import HOST, live_server
from tiny_model import write_model

FINISHED = (0, 3)  # the second is for the bad row that each table has
PATIENCE = 120.0
MOST_KILLS = 6  # of one job
MOST_WORKER_KILLS = 2  # in one run: after more, a row may be blamed and become an error row
LARGEST_DISK = 10**9


class Run:
    """One start of a job's command, in a folder of its own."""

    def __init__(self, words: list[str], folder: Path, log: Path) -> None:
        self._log = log
        self._children: set[psutil.Process] = set()
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder / "tmp"))
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "rowmill", *words],
                cwd=folder,
                env=os.environ | temporary,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    @property
    def said(self) -> str:
        return self._log.read_text("utf-8", "replace")

    def workers(self) -> list[psutil.Process]:
        """Those alive, among all that any call has seen."""
        with suppress(psutil.Error):
            self._children.update(psutil.Process(self.process.pid).children())
        return sorted(filter(is_alive, self._children), key=lambda child: child.pid)

    def outlasts(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.poll() is None

    def reaches(self, condition: Callable[[], object]) -> None:
        """Waits until the condition holds, or the command ends."""
        deadline = time.monotonic() + PATIENCE
        while not condition() and self.outlasts(0.01):
            self.check(time.monotonic() < deadline, "it hangs")

    def end(self) -> int:
        self.reaches(lambda: False)
        deadline = time.monotonic() + PATIENCE
        while any(map(is_alive, self._children)):
            self.check(time.monotonic() < deadline, "a worker outlives it")
            time.sleep(0.01)
        self.check("Traceback" not in self.said, "it printed a traceback")
        return self.process.returncode

    def check(self, holds: object, fault: str) -> None:
        if not holds:
            for process in (self.process, *self.workers()):
                process.kill()
            raise SystemExit(
                f"{subprocess.list2cmdline(self.process.args)}\n{self.said}\nFAULT: {fault}"
            )


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def full(disk: Path) -> Iterator[None]:
    filler = disk / "filler"
    try:
        with filler.open("wb", buffering=0) as file:
            for size in (2**20, 2**12):
                try:
                    while True:
                        file.write(bytes(size))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
        yield
    finally:
        filler.unlink(missing_ok=True)


@dataclass(frozen=True)
class Unbroken:
    output: bytes
    seconds: float


class Soak:
    def __init__(self, seed: int, scratch: Path, disk: Path | None) -> None:
        self.counts: Counter[str] = Counter()
        self._random = random.Random(seed)
        self._log = scratch / "log"
        self._disk = disk
        self._folder = (disk or scratch) / "job"
        self._unbroken: dict[tuple[str, str], Unbroken] = {}

    @property
    def kills(self) -> int:
        return self.counts["coordinators killed"] + self.counts["workers killed"]

    def job(self, name: str, kind: Kind, extension: str) -> None:
        output = self._folder / f"out.{extension}"
        words = [*map(str, kind.words), "-o", output.name]
        if (name, extension) not in self._unbroken:
            with self._fresh_folder():
                began, run = time.monotonic(), Run(words, self._folder, self._log)
                run.check(run.end() in FINISHED, "it failed unharmed")
                seconds = time.monotonic() - began
                run.check(kind.says in run.said, "it took another path")
                self._unbroken[name, extension] = Unbroken(output.read_bytes(), seconds)
        unbroken, before, kept = self._unbroken[name, extension], self.kills, 0
        with self._fresh_folder():
            while True:
                run, journal = Run(words, self._folder, self._log), Path(f"{output}.journal")
                if self.kills - before < MOST_KILLS:
                    status = self._harm(run, unbroken.seconds, journal)
                else:
                    run.check((status := run.end()) in FINISHED, "it failed unharmed")
                if resumed := re.search(r"Resuming: ([\d,]+) of", run.said):
                    run.check((rows := int(resumed[1].replace(",", ""))) >= kept, "rows were lost")
                    kept = rows
                    self.counts["runs that resumed finished rows"] += 1
                if output.exists():
                    run.check(output.read_bytes() == unbroken.output, "the output differs")
                    if not journal.exists():  # a finished job starts afresh
                        kept = 0
                if status in FINISHED:
                    break
            left = {path.name for path in self._folder.rglob("*")}
            run.check(left == {output.name, "tmp", *kind.keeps}, f"it leaves {sorted(left)}")
        self.counts[f"jobs: {name}"] += 1

    def _harm(self, run: Run, seconds: float, journal: Path) -> int | None:
        """Returns its exit status, or None if it was killed."""
        choice = self._random.choice
        for _ in range(choice(range(MOST_WORKER_KILLS + 1))):
            pause, which = self._random.uniform(0, seconds / 2), self._random.random()
            if run.outlasts(pause) and (workers := run.workers()):
                with suppress(psutil.NoSuchProcess):
                    workers[int(which * len(workers))].kill()
                    self.counts["workers killed"] += 1
        pause = self._random.uniform(0, seconds)
        harm = choice(("kill", "kill", "kill", "late", "fill"))
        if harm == "late":  # once the workers have gone, as the output is completed
            pause /= 20
            run.reaches(lambda: "Running on" in run.said and journal.exists() and not run.workers())
        if run.outlasts(pause):
            if harm == "fill" and self._disk:
                with full(self._disk):
                    status = run.end()
                if status not in FINISHED:
                    self.counts["runs stopped by a full disk"] += 1
                    run.check(re.search("(?i)disk|space", run.said), "a full disk is not named")
                return status
            run.workers()  # noted now, so that `end` can check that none outlives the kill
            run.process.kill()
            if run.end() in FINISHED:  # just before the kill
                return run.process.returncode
            self.counts["coordinators killed"] += 1
            return None
        run.check((status := run.end()) in FINISHED, "it did not get over a worker's death")
        return status

    @contextmanager
    def _fresh_folder(self) -> Iterator[None]:
        (self._folder / "tmp").mkdir(parents=True)
        yield
        shutil.rmtree(self._folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=1000, help="and at least one job of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--disk", type=Path, help="an empty folder whose file system may be filled")
    parser.add_argument("--kinds", nargs="+", help="only these")
    parser.add_argument("--scale", type=float, default=1, help="of the number of rows")
    args = parser.parse_args()
    if args.disk and shutil.disk_usage(args.disk).total > LARGEST_DISK:
        parser.error(f"{args.disk} is on a file system of over 1 GB, which this will not fill.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["ROWMILL_CACHE_DIR"] = str(scratch / "cache")
        model = write_model(scratch / "model", 256, 4)
        soak = Soak(args.seed, scratch, args.disk and args.disk.resolve())
        with live_server(str(model), "--devices", "cpu", "--threads", 1) as server:
            every = kinds(scratch, model, f"http://{HOST}:{server.port}/v1", args.scale)
            names = args.kinds or list(every)
            for number in itertools.count():
                turn, place = divmod(number, len(names))
                if turn and soak.kills >= args.kills:
                    break
                extension = FORMATS[(args.seed + turn + place) % len(FORMATS)]
                soak.job(names[place], every[names[place]], extension)
                print(f"{soak.kills:,} kills, after {names[place]} to {extension}", flush=True)
    print("Every output equals an unbroken run's, and no other file stayed.")
    for what, count in sorted(soak.counts.items()):
        print(f"{count:6,} {what}")


if __name__ == "__main__":
    main()
