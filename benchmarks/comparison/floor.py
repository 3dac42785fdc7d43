"""The least time that a job could take on this machine, with int8 weights and an fp16 cache."""

from collections.abc import Mapping, Sequence

from peers.job import Job, shared_length

from rowmill.backends.protocol import Network
from rowmill.backends.weights import Linear


def distinct_work(prompts: Sequence[Sequence[int]]) -> tuple[int, int]:
    """With each distinct prefix computed once: the tokens, and the keys that they attend to."""
    tokens = keys = 0
    previous: Sequence[int] = []
    for prompt in sorted(map(list, prompts)):
        shared = shared_length(previous, prompt)
        tokens += len(prompt) - shared
        keys += sum(range(shared + 1, len(prompt) + 1))
        previous = prompt
    return tokens, keys


def least_seconds(network: Network, job: Job, limits: Mapping[str, float]) -> float:
    """Each pass takes the longer of its arithmetic and its reading.

    Matrices run at the instruction's peak, and attention at its kernel's measured rate.
    """
    shape = network.shape
    linears = [w for w in network.weights if isinstance(w, Linear) and w is not network.head]
    body = sum(linear.inputs * linear.outputs for linear in linears)
    head = shape.hidden * (len(job.labels) or shape.vocabulary)
    qkv = shape.hidden * (shape.heads + 2 * shape.kv_heads) * shape.head_size
    last_layer = body // shape.layers - qkv  # only a prompt's last token goes through this
    token_bytes = 2 * 2 * shape.kv_heads * shape.head_size * shape.layers

    def one_pass(products: int, keys: int, cached_tokens: int) -> float:
        matrices = 2 * products / limits["peak_ops_per_second"]
        attention = 4 * shape.heads * shape.head_size * keys / limits["attention_ops_per_second"]
        reading = (body + head + cached_tokens * token_bytes) / limits["bytes_per_second"]
        return max(matrices + attention, reading)

    prompts = [job.prompts[row] for row in job.rows()]
    tokens, keys = distinct_work(prompts)
    lengths, sequences = sum(map(len, prompts)), len(prompts) * job.n
    products = tokens * (body - last_layer) + len(prompts) * (last_layer + head)
    seconds = one_pass(products, keys * (shape.layers - 1) + lengths, tokens)
    for step in range(1, job.new_tokens):
        keys = (lengths * job.n + sequences * step) * shape.layers
        seconds += one_pass(sequences * (body + head), keys, tokens + sequences * step)
    return seconds * len(job.prompts) / len(prompts)
