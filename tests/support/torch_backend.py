"""Runs the torch backend beside the reference, on a GPU if there is one."""

import os

import numpy as np
import pytest
import torch
from support.kernels import random_adapter
from support.scripted import results_of
from torch.utils._python_dispatch import TorchDispatchMode

from rowmill.backends.reference import ReferenceBackend
from rowmill.backends.step import Probe, Step
from rowmill.backends.torch.backend import TorchBackend
from rowmill.backends.torch.devices import Device
from rowmill.engine.engine import Engine
from rowmill.engine.settings import EngineSettings
from rowmill.models.architectures import build_network
from rowmill.models.synthetic import RandomWeights

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
VOCABULARY = 200
_LLAMA = {
    "model_type": "llama",
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
}
CONFIGS = {
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 20},
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 30,
        "n_head": 2,
        "n_layer": 2,
        "vocab_size": VOCABULARY,
    },
}


def need_triton():
    triton = pytest.importorskip("triton")
    if DEVICE != "cpu":
        if torch.cuda.get_device_capability(DEVICE) < (8, 0):
            pytest.skip("Triton needs compute capability 8.0")
    elif os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("without a GPU, Triton needs TRITON_INTERPRET=1")
    elif triton.__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6 needs NumPy below 2.4")


class PretendGpu(Device):
    """The CPU with a GPU's manners. Like a graph, a replay sees only the tensors first captured."""

    queued = True
    processors = 8

    def __init__(self, free=2**24, scratch=2**20, warms_up=True):
        super().__init__()
        self.free, self.scratch, self.warms_up = free, scratch, warms_up
        self.captures = self.replays = 0
        self._results = []

    def download(self, tensors):
        """A real copy is queued before any later work, which may overwrite the tensors."""
        return super().download([tensor.clone() for tensor in tensors])

    def capture(self, work):
        self.captures += 1
        results = []

        def replay():
            self.replays += 1
            for other in self._results:  # graphs share one pool
                other.fill_(torch.nan if other.is_floating_point() else -1)
            fresh = work()
            if not results:
                results.extend(map(torch.empty_like, fresh))
                self._results += results
            return tuple(map(torch.Tensor.copy_, results, fresh))

        return replay

    def peak_bytes(self, work):
        if self.warms_up:
            work()
        return self.scratch

    def free_bytes(self):
        return self.free


WAITING_CALLS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal"}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def queued_device(warms_up=False):
    return PretendGpu(warms_up=warms_up) if DEVICE == "cpu" else DEVICE


def loaded(backend, config="llama"):
    """With two adapters of different ranks and targets."""
    network = build_network(CONFIGS[config] if isinstance(config, str) else config)
    first = random_adapter(network, 1, 3, ("q_proj", "v_proj", "down_proj", "c_attn", "lm_head"))
    second = random_adapter(network, 2, 10, ("k_proj", "gate_proj", "up_proj", "c_fc", "c_proj"))
    backend.load(network, RandomWeights(network), [{}, first, second])
    return network


def opened(backend, config="llama", pages=256, sequences=1):
    if loaded(backend, config).shape.states:
        backend.open_states(None, 8)
    backend.open_cache(pages * backend.page_bytes, 2, sequences)
    return backend


def pair(config="llama", precision="float32", *, triton=False, device=DEVICE, **cache):
    backend = TorchBackend(device, precision, 1, triton=triton)
    return opened(backend, config, **cache), opened(ReferenceBackend(), config, **cache)


def make_step(chunks, *, adapters=None, copies=(), quiet=(), queries=None, carried=None):
    """A chunk is (tokens, first position, pages). All but the `quiet` ones ask for every logit."""
    starts = np.cumsum([0, *(len(tokens) for tokens, _, _ in chunks)], dtype=np.int32)
    tables = np.zeros((len(chunks), max(len(pages) for _, _, pages in chunks)), np.int32)
    for row, (_, _, pages) in zip(tables, chunks, strict=True):
        row[: len(pages)] = pages
    outputs = [starts[i + 1] - 1 for i in range(len(chunks)) if i not in quiet]
    return Step(
        tokens=np.concatenate([tokens for tokens, _, _ in chunks]).astype(np.int32),
        positions=np.concatenate([np.arange(len(t)) + at for t, at, _ in chunks]).astype(np.int32),
        starts=starts,
        page_tables=tables,
        adapters=np.array(adapters or [0] * len(chunks), np.int32),
        copy_from=np.array([source for source, _ in copies], np.int32),
        copy_to=np.array([target for _, target in copies], np.int32),
        outputs=np.array(outputs, np.int32),
        queries=tuple(queries or [Probe(tuple(range(VOCABULARY)))] * len(outputs)),
        carried=None if carried is None else np.array(carried, np.int32),
    )


def logits(backend, step):
    return np.array([answer.logits for answer in backend.run(step)()])


def make_engine(backend, config="llama", **settings):
    network = loaded(backend, config)
    settings = EngineSettings(**{"batch_size": 16, "cache_memory": 2**22} | settings)
    return Engine(backend, network.shape, end_tokens=[2], settings=settings, adapters=["a", "b"])


def finish(engine, requests):
    """Their results, in the order of the requests."""
    results = {result.id: result for result in results_of(engine, requests)}
    return [results[request.id] for request in requests]
