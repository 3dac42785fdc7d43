import weakref

import pytest
import torch
from support.torch_backend import (
    DEVICE,
    PretendGpu,
    finish,
    loaded,
    make_engine,
    make_step,
    opened,
    queued_device,
)

from rowmill.backends.torch import backend as module
from rowmill.backends.torch.backend import TorchBackend
from rowmill.backends.torch.ops import TorchOps
from rowmill.engine.request import Request, Sampling
from rowmill.errors import DeviceMemoryError, RefusedError

PAGE_BYTES = 4096
REQUESTS = [Request(i, tuple(range(3 + i, 30)), Sampling(6)) for i in range(6)]


def pages(device, limit=None, sequences=16):
    backend = TorchBackend(device, "float32", 1)
    loaded(backend)
    assert backend.page_bytes == PAGE_BYTES
    return backend.open_cache(limit, 64, sequences)


def cramp(monkeypatch, most_tokens, error=None):
    """Makes a larger step run out of memory between two layers."""
    attend = TorchOps.attend

    def cramped(self, qkv, attention, **options):
        if attention.layer == 1 and len(qkv) > most_tokens:
            if error:
                raise error
            qkv.new_empty(2**55)
        return attend(self, qkv, attention, **options)

    monkeypatch.setattr(TorchOps, "attend", cramped)


def answers(engine):
    return [result.error or result.samples[0].token_ids for result in finish(engine, REQUESTS)]


def test_the_cache_takes_most_of_what_the_worst_step_leaves():
    assert pages(PretendGpu(free=300 * PAGE_BYTES, scratch=100 * PAGE_BYTES)) == 180


def test_the_cache_is_no_larger_than_the_sequences_could_fill():
    assert pages(PretendGpu(), sequences=2) == 2 * 1024 // 16


def test_a_cache_limit_is_kept_and_one_beyond_the_memory_is_reported(caplog):
    device = PretendGpu(free=100 * PAGE_BYTES, scratch=0)
    assert pages(device, 10 * PAGE_BYTES) == 10
    assert not caplog.text
    assert pages(device, 2**40) == 90
    assert "room for only 368,640 bytes of --cache-memory" in caplog.text


def test_a_model_that_leaves_no_room_is_refused_with_a_way_out(monkeypatch):
    with pytest.raises(RefusedError, match=r"no room for a cache.*--precision int8"):
        pages(PretendGpu(free=PAGE_BYTES, scratch=PAGE_BYTES))
    monkeypatch.setattr(module, "DeviceWeights", lambda *args, **options: torch.empty(2**55))
    with pytest.raises(RefusedError, match=r"weights do not fit.*--precision int8"):
        pages(PretendGpu())


@pytest.mark.parametrize(
    "error",
    [None, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")],
)
def test_running_out_of_memory_shrinks_the_step_and_loses_nothing(monkeypatch, caplog, error):
    engine = make_engine(TorchBackend(queued_device(), "float32", 1))
    expected = answers(engine)
    cramp(monkeypatch, 4, error)
    assert answers(engine) == expected
    assert "ran out of memory" in caplog.text


def test_a_step_that_runs_out_of_memory_holds_none_when_the_device_is_released(monkeypatch):
    device, tensors, held = PretendGpu(), [], []
    backend = opened(TorchBackend(device, "float32", 1))

    def attend(self, qkv, attention, **options):
        tensors.append(weakref.ref(qkv))
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(TorchOps, "attend", attend)
    monkeypatch.setattr(device, "release", lambda: held.extend(t() is not None for t in tensors))
    with pytest.raises(DeviceMemoryError):
        backend.run(make_step([([1, 2], 0, [0])]))
    assert held == [False]


def test_a_warm_up_that_does_not_fit_is_no_refusal(monkeypatch):
    expected = answers(make_engine(TorchBackend(DEVICE, "float32", 1)))
    cramp(monkeypatch, 20)
    assert (
        answers(make_engine(TorchBackend(queued_device(warms_up=True), "float32", 1))) == expected
    )


def test_another_error_is_not_taken_for_a_lack_of_memory(monkeypatch):
    engine = make_engine(TorchBackend("cpu", "float32", 1))
    cramp(monkeypatch, 4, RuntimeError("an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal"):
        answers(engine)


def test_decoding_goes_on_without_graphs_if_none_fits(monkeypatch, caplog):
    expected = answers(make_engine(TorchBackend("cpu", "float32", 1)))
    device = PretendGpu()
    engine = make_engine(TorchBackend(device, "float32", 1))
    monkeypatch.setattr(device, "capture", lambda work: torch.empty(2**55))
    assert answers(engine) == expected
    assert caplog.text.count("no memory for CUDA graphs") == 1


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")
def test_closing_hands_the_memory_back():
    engine = make_engine(TorchBackend(DEVICE, "float32", 1), cache_memory=2**28)
    answers(engine)
    held = torch.cuda.memory_reserved(DEVICE)
    engine.close()
    assert torch.cuda.memory_reserved(DEVICE) <= held - 2**28
