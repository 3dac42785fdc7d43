"""Transformers in fp32, tuned for each workload. Its answers are the others' reference."""

import copy

import torch

from peers.job import Job, Outcome, Tokens, peak_bytes, serve, timed
from peers.transformers_plain import VERSION, Model, generate, load


def classify(model: Model, job: Job) -> Outcome:
    """The shared prefix once, one pass a batch, and only the labels' rows of the output head."""
    shared, batches = job.shared, job.batches(16)
    head = model.lm_head.weight[job.label_ids]
    prefix = model.base_model(torch.tensor([job.prompts[0][:shared]])).past_key_values

    def score(batch: list[int]) -> list[str]:
        tails = [job.prompts[row][shared:] for row in batch]
        ids = torch.tensor([tail + [0] * (len(tails[-1]) - len(tail)) for tail in tails])
        cache = copy.deepcopy(prefix)
        cache.batch_repeat_interleave(len(batch))
        hidden = model.base_model(ids, past_key_values=cache).last_hidden_state
        last = hidden[range(len(batch)), [len(tail) - 1 for tail in tails]]
        return [job.labels[best] for best in (last @ head.T).argmax(-1).tolist()]

    labels, seconds = timed(lambda: [label for batch in batches for label in score(batch)])
    rows = [row for batch in batches for row in batch]
    return Outcome(seconds, rows, VERSION, peak_bytes(), labels=labels)


def continue_together(model: Model, job: Job) -> list[Tokens]:
    """Keep one copy of the shared prefix: all branches follow it in one sequence, masked apart."""
    shared = job.shared
    cache = model.base_model(torch.tensor([job.prompts[0][:shared]])).past_key_values
    tails = [prompt[shared:] for prompt in job.prompts for _ in range(job.n)]
    ids = torch.tensor([token for tail in tails for token in tail])
    branch = torch.tensor([b for b, tail in enumerate(tails) for _ in tail])
    position = torch.tensor([shared + k for tail in tails for k in range(len(tail))])
    last = torch.tensor([len(tail) for tail in tails]).cumsum(0) - 1
    cached_branch = cached_position = torch.empty(0, dtype=torch.long)
    steps = []
    for _ in range(job.new_tokens):
        cached_branch = torch.cat([cached_branch, branch])
        cached_position = torch.cat([cached_position, position])
        own = (branch[:, None] == cached_branch) & (position[:, None] >= cached_position)
        mask = torch.cat([torch.ones(len(ids), shared, dtype=torch.bool), own], dim=1)
        hidden = model.base_model(
            ids[None],
            attention_mask=mask[None, None] if len(tails) > 1 else None,
            position_ids=position[None],
            past_key_values=cache,
        ).last_hidden_state
        ids = choose(model.lm_head(hidden[0, last]), job.temperature)
        steps.append(ids)
        position = position[last] + 1
        branch = last = torch.arange(len(tails))
    return torch.stack(steps, dim=1).tolist()


def choose(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    if not temperature:
        return logits.argmax(-1)
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)  # quicker than torch.multinomial
    draws = torch.rand(len(logits), 1) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws)[:, 0]


def run(job: Job) -> Outcome:
    model = load(job)
    if job.kind == "classify":
        return classify(model, job)
    if job.kind == "concurrent":  # one padded batch, whose cache is not copied at every step
        static = {"cache_implementation": "static", "disable_compile": True}
        outputs, seconds = timed(lambda: generate(model, job.prompts, job.new_tokens, **static))
    else:
        outputs, seconds = timed(lambda: continue_together(model, job))
    return Outcome(seconds, job.rows(), VERSION, peak_bytes(), outputs=outputs)


if __name__ == "__main__":
    with torch.inference_mode():
        serve(run)
