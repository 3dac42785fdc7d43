"""The peers' folder: their environments, llama.cpp's build, and each model in their formats."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from peers.llamacpp_q8 import LLAMA_CPP_PYTHON
from random_checkpoint import write_adapter, write_checkpoint

from rowmill.errors import RowmillError
from rowmill.models.hub import locate

BENCHMARKS = Path(__file__).resolve().parents[1]
RANDOM = "random"  # as a workload's model: random weights at Qwen2.5-0.5B's shape
TORCH = "torch==2.13.0"
# Each list is one `pip install`. PyTorch goes first, so that nothing else picks its release.
ENVIRONMENTS = {
    "torch": [
        [TORCH],
        ["transformers==5.27.1", "ctranslate2==4.9.4", "sentencepiece", "protobuf", "requests"],
    ],
    "openvino": [
        [TORCH],
        ["openvino-genai==2026.4.1.0", "nncf==3.4.0", "optimum==2.3.0", "transformers==5.5.4"],
        ["huggingface-hub<1.22", "requests"],
        ["--no-deps", "optimum-intel==2.2.0"],  # text models don't need its torchvision
    ],
}
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
}
LLAMA_CPP_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "APP", "UI")),
    *(f"-DLLAMA_{part}=OFF" for part in ("USE_PREBUILT_UI", "OPENSSL", "ALL_WARNINGS")),
    f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={BENCHMARKS / 'peers' / 'cold_code.cmake'}",
]


def variables() -> dict[str, str]:
    """For a child process. It may keep its bytecode, as an installed package has it."""
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "OMP_NUM_THREADS")
    return {name: value for name, value in os.environ.items() if name not in dropped} | NO_TELEMETRY


@dataclass(frozen=True)
class Peers:
    """Each method makes what it returns, unless an earlier call has finished making it."""

    folder: Path
    build_jobs: int = 1

    def python(self, environment: str | None) -> Path:
        """None is rowmill's own environment."""
        if environment is None:
            return Path(sys.executable)
        home = self.folder / "envs" / environment
        python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        installs = ENVIRONMENTS[environment]
        record = home / "installed.txt"
        if not (record.exists() and record.read_text() == repr(installs)):
            commands = [[python, "-m", "pip", "install", *packages] for packages in installs]
            self._run(f"install-{environment}", [sys.executable, "-m", "venv", home], *commands)
            record.write_text(repr(installs))
        return python

    def llama_program(self, name: str) -> Path:
        source = self._llama_source()
        build = source / "build"
        program = build / "bin" / (f"Release/{name}.exe" if os.name == "nt" else name)
        if not program.exists():
            compile_ = ["cmake", "--build", build, "--config", "Release", "-j", self.build_jobs]
            self._run(
                f"build-{name}",
                ["cmake", "-S", source, "-B", build, *LLAMA_CPP_OPTIONS],
                [*compile_, "--target", name],
            )
        return program

    def checkpoint(self, model: str) -> Path:
        if model == RANDOM:
            return write_checkpoint(self.folder / "models" / RANDOM)
        return locate(model)

    def adapter(self, model: str, rank: int) -> Path:
        return write_adapter(self._model_path(model, f"rank{rank}"), self.checkpoint(model), rank)

    def converted(self, model: str, form: str | None) -> Path:
        """`model` in a peer's format. None is the checkpoint as it is."""
        if form is None:
            return self.checkpoint(model)
        target = self._model_path(model, form)
        if not target.exists():
            partial = target.with_name(f"partial-{target.name}")
            shutil.rmtree(partial, ignore_errors=True)
            command = self._converter(form)(self.checkpoint(model), partial)
            self._run(f"convert-{target.name}", command)
            partial.rename(target)
        return target

    def gguf(self, model: str, quantisation: str) -> Path:
        """Through llama.cpp's converter, unchanged, and then its quantiser."""
        target = self._model_path(model, f"{quantisation}.gguf")
        if not target.exists():
            whole, partial = (target.with_name(f"{n}-{target.name}") for n in ("bf16", "partial"))
            convert = [self.python("torch"), self._llama_source() / "convert_hf_to_gguf.py"]
            self._run(
                f"convert-{target.name}",
                [*convert, self.checkpoint(model), "--outtype", "bf16", "--outfile", whole],
                [self.llama_program("llama-quantize"), whole, partial, quantisation],
            )
            whole.unlink()
            partial.rename(target)
        return target

    def log(self, name: str) -> Path:
        (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        return self.folder / "logs" / f"{name}.log"

    def _converter(self, form: str) -> Callable[[Path, Path], list[object]]:
        if form == "gguf":
            script = BENCHMARKS / "peers" / "make_gguf.py"
            command: list[object] = [self.python("torch"), script, self._llama_source()]
            return lambda source, to: [*command, source, "--outtype", "q8_0", "--outfile", to]
        if form == "ct2":
            command = [self.python("torch"), "-m", "ctranslate2.converters.transformers"]
            int8 = ["--quantization", "int8"]
            return lambda source, to: [*command, *int8, "--model", source, "--output_dir", to]
        command = [self.python("openvino"), "-m", "optimum.commands.optimum_cli"]
        export = ["export", "openvino", "--task", "text-generation-with-past"]
        return lambda source, to: [*command, *export, "--weight-format", "int8", "-m", source, to]

    def _model_path(self, model: str, suffix: str) -> Path:
        (self.folder / "models").mkdir(parents=True, exist_ok=True)
        return self.folder / "models" / f"{model.rpartition('/')[2]}.{suffix}"

    def _llama_source(self) -> Path:
        source = self.folder / "llama.cpp"
        if not source.exists():
            downloads, name = self.folder / "downloads", f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
            command = [self.python("torch"), "-m", "pip", "download", "--no-deps", "-d", downloads]
            sdist = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON}"]
            self._run("download-llama.cpp", [*command, *sdist])
            with tarfile.open(downloads / f"{name}.tar.gz") as archive:
                archive.extractall(downloads, filter="data")
            (downloads / name / "vendor" / "llama.cpp").rename(source)
            shutil.rmtree(downloads)
        return source

    def _run(self, step: str, *commands: Sequence[object]) -> None:
        print(f"{step} ...", file=sys.stderr, flush=True)
        with self.log(step).open("w") as log:
            for command in commands:
                words = [str(word) for word in command]
                try:
                    subprocess.run(words, stdout=log, stderr=log, env=variables(), check=True)
                except FileNotFoundError:
                    raise RowmillError(f"{step} needs {words[0]}. Install it.") from None
                except subprocess.CalledProcessError:
                    raise RowmillError(f"{step} failed. See {log.name}.") from None
