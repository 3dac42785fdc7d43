"""The Triton kernel over long contexts, where tiles are shared, split and merged."""

import numpy as np
import pytest
import torch
from support.torch_backend import DEVICE, make_step, need_triton

from rowmill.backends.protocol import Shape
from rowmill.backends.torch.devices import open_device
from rowmill.backends.torch.layout import AttentionKind, lay_out
from rowmill.backends.weights import Attention

# Heads, heads with keys of their own, their size, and the type.
SMALL = [(3, 1, 8, "float32")]
REAL = [(28, 4, 128, "bfloat16"), (14, 2, 64, "float16"), (4, 4, 64, "bfloat16")]


@pytest.fixture(params=SMALL if DEVICE == "cpu" else SMALL + REAL, ids=str)
def check(request):
    need_triton()
    from rowmill.backends.torch.fused.kernels import TritonKernels

    heads, kv_heads, size, name = request.param
    kernels = TritonKernels(Shape(1, 8, heads, kv_heads, size, 8, 4096), 16, processors=20)
    device = open_device(DEVICE)

    def check(chunks, *, padded=False, sinks=False, **options):
        """Compares with softmax in float64, and returns the most parts that any token had."""
        step, dtype = make_step(chunks), getattr(torch, name)
        attention = Attention(0, heads, kv_heads, size, size**-0.5, **options)
        kind = AttentionKind.of(attention)
        torch.manual_seed(0)
        sink = 6 + torch.randn(heads) if sinks else torch.full((heads,), -torch.inf)
        cache = torch.randn(2, 16 * (2 + step.page_tables.max()), kv_heads, size).to(dtype)
        with device.active():
            sent = lay_out(step, kernels, [kind], padded=padded).send(device)
            positions, plan = sent["rows"]["positions"], sent[kind.plan(final=False)]
            q = (2 * torch.randn(len(positions), heads, size)).to(dtype)
            own = sink.to(DEVICE) if sinks else None
            got = kernels.attend(
                q.to(DEVICE), attention, own, cache.to(DEVICE), positions, plan
            ).cpu()
            parts = int(plan["merges"][:, 2].max())
        owners = np.arange(len(chunks)).repeat(np.diff(step.starts))
        for token, (table, last) in enumerate(
            zip(step.page_tables[owners], step.positions, strict=True)
        ):
            seen = np.arange(last + 1)[-(attention.window or 0) :]
            slots = torch.from_numpy((table[seen // 16] + 1) * 16 + seen % 16)
            keys, values = cache[:, slots].double().repeat_interleave(heads // kv_heads, dim=2)
            scores = torch.einsum("hd,khd->hk", q[token].double(), keys) * attention.scale
            if attention.cap:
                scores = attention.cap * (scores / attention.cap).tanh()
            shares = torch.cat([scores, sink[:, None]], dim=1).softmax(-1)[:, :-1]
            expected = torch.einsum("hk,khd->hd", shares, values).flatten()
            tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
            assert (got[token] - expected).norm() < tolerance * expected.norm()
        return parts

    return check


def test_a_lone_decode_is_split_into_many_parts(check):
    assert check([([0], 2300, list(range(144))[::-1])], padded=True) > 4


def test_samples_of_one_prompt_fill_several_shared_tiles(check):
    prompt = list(range(9))
    assert check([([0], 144 + row % 16, [*prompt, 9 + row]) for row in range(23)], padded=True) > 1


def test_a_split_that_lies_ahead_of_some_tokens_adds_nothing_to_them(check):
    assert check([([0] * 20, 118, list(range(9)))]) == 2


def test_a_window_in_several_parts_meets_its_sink_once(check):
    chunks = [([0] * 3, 400, list(range(26))), ([0], 5, [26])]
    assert check(chunks, sinks=True, window=270, cap=3.0) == 3
