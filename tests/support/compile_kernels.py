"""Compiles, for a GPU that need not be there, every kernel that a few real steps would launch.

Usage: compile_kernels.py CAPABILITY SHAPE:PRECISION:TYPE... Prints JSON for each compilation.
The launches are the backend's own, so the kernels are specialised as they would be on the GPU.
"""

import json
import sys

import torch
from support.torch_backend import CONFIGS, loaded, make_step
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from rowmill.backends.step import Draw
from rowmill.backends.torch import backend

# The heads of Qwen2-7B with Qwen3's norms, and of GPT-2. The vocabulary fills the sampler's block.
SHAPES = {
    "wide": CONFIGS["qwen3"]
    | {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 8208, "num_hidden_layers": 1}
    | {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128},
    "gpt2": CONFIGS["gpt2"] | {"n_embd": 256, "n_head": 4, "n_layer": 1},
    # The heads of gpt-oss, with its window, sinks and experts.
    "gpt_oss": CONFIGS["llama"]
    | {"model_type": "gpt_oss", "num_attention_heads": 16, "head_dim": 64, "num_hidden_layers": 1}
    | {"hidden_size": 256, "intermediate_size": 256, "sliding_window": 200}
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


class AbsentGpu:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(function, grid):
    def launch(*args, **options):
        kernel = function.run(*args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    return launch


def launch_everything(config, precision, dtype, *, whole):
    """Unless `whole`, without adapters or the sampler, which are the same for every shape."""
    backend.activation_type = lambda device, precision: dtype
    replica = backend.TorchBackend("cpu", precision, 1, triton=True)
    loaded(replica, config)
    shared = list(range(8))
    chunks = [([1], 128, [*shared, 8]), ([1], 128, [*shared, 9])]
    if whole:
        replica.run(make_step(chunks, adapters=[1, 2], queries=[Draw(1.0, 5, 0.5)] * 2))
    else:
        replica.run(make_step(chunks))


compiled = {}
if __name__ == "__main__":
    driver.set_active(AbsentGpu(int(sys.argv[1])))
    JITFunction.__getitem__ = compile_only
    for case in sys.argv[2:]:
        shape, precision, dtype = case.split(":")
        launch_everything(SHAPES[shape], precision, getattr(torch, dtype), whole=not compiled)
    for kernel in compiled.values():
        facts = {
            "name": kernel.name,
            "machine_code": len(kernel.asm["cubin"]),
            "shared_memory": kernel.metadata.shared,
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }
        print(json.dumps(facts))
