import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]
SHARED_MEMORY = 99 * 1024  # the least that a block may have from compute capability 8.0 on


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        ("80", ["gpt2:int8:float16", "gpt_oss:bfloat16:bfloat16"]),
        ("90", ["wide:int8:bfloat16", "gpt_oss:int8:bfloat16"]),
    ],
)
def test_every_kernel_compiles_ahead_of_time(capability, cases, tmp_path):
    pytest.importorskip("triton")
    from rowmill.backends.torch import fused

    sources = "".join(path.read_text() for path in Path(fused.__file__).parent.glob("*.py"))
    paths = os.pathsep.join([str(TESTS), *sys.path])
    done = subprocess.run(
        [sys.executable, TESTS / "support" / "compile_kernels.py", capability, *cases],
        env=os.environ
        | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {k["name"] for k in kernels} == set(re.findall(r"^ +(_[a-z0-9_]+)\[", sources, re.M))
    assert all(k["machine_code"] and k["shared_memory"] <= SHARED_MEMORY for k in kernels)
    products = {k["name"] for k in kernels if k["tensor_cores"]}
    assert products == {"_attend", "_int8_product", "_adapter_product", "_grouped_product"}
