"""What runs on a CPU when PyTorch or the kernels are not installed."""

import subprocess
import sys

import pytest


def run_python(code, *args):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, check=True
    )


def test_the_cpu_path_imports_neither_torch_nor_transformers(tiny_model):
    code = """import sys, rowmill
rowmill.LLM(sys.argv[1], devices=["cpu"]).generate(["a"], max_new_tokens=1)
print(sorted({"torch", "transformers"} & set(sys.modules)))"""
    assert run_python(code, tiny_model).stdout == "[]\n"


@pytest.mark.parametrize(("hidden", "backend"), [([], "torch"), (["torch"], "reference")])
def test_without_the_kernels_it_runs_slowly_and_says_how_to_get_them(tiny_model, hidden, backend):
    if backend == "torch":
        pytest.importorskip("torch")  # the wheels are tested without it
    code = """import sys
sys.modules.update(dict.fromkeys(["rowmill._kernels", *sys.argv[2:]]))
import rowmill
llm = rowmill.LLM(sys.argv[1], devices=["cpu"])
print(llm.backend, llm.generate(["a"], max_new_tokens=1)[0].error)"""
    done = run_python(code, tiny_model, *hidden)
    assert done.stdout.startswith(backend)
    assert done.stdout.endswith(" None\n")
    assert f"slow {backend} backend" in done.stderr
    assert "install a C++ compiler" in done.stderr
