"""Transformers in fp32, as people write it: `generate`, on one prompt or two at a time."""

import torch
import transformers

from peers.job import Job, Outcome, Tokens, peak_bytes, serve, timed

Model = transformers.PreTrainedModel
VERSION = f"{transformers.__version__}, PyTorch {torch.__version__}"


def load(job: Job) -> Model:
    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    generate(model, [job.prompts[0][:4]], 2)
    return model


def generate(model: Model, prompts: list[Tokens], new: int, **options: object) -> list[Tokens]:
    """Exactly `new` tokens each, unless the options lower `min_new_tokens`."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts])
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    options = {"min_new_tokens": new, "do_sample": False, **options}
    out = model.generate(ids, attention_mask=mask, max_new_tokens=new, pad_token_id=0, **options)
    return out[:, width:].tolist()


def classify(model: Model, job: Job) -> Outcome:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    batches = job.batches(2)

    def answer(batch: list[int]) -> list[str]:
        out = generate(model, [job.prompts[row] for row in batch], 8, min_new_tokens=0)
        return tokenizer.batch_decode(out, skip_special_tokens=True)

    texts, seconds = timed(lambda: [text for batch in batches for text in answer(batch)])
    words = [text.strip().strip(".!\"'").lower() for text in texts]
    labels = [word if word in job.labels else None for word in words]
    rows = [row for batch in batches for row in batch]
    return Outcome(seconds, rows, VERSION, peak_bytes(), labels=labels)


def run(job: Job) -> Outcome:
    model = load(job)
    if job.kind == "classify":
        return classify(model, job)
    options = {}
    if job.temperature:
        options = {"do_sample": True, "temperature": job.temperature, "top_k": 0}

    def answer(row: int) -> list[Tokens]:
        prompts = [job.prompts[row]]
        return generate(model, prompts, job.new_tokens, num_return_sequences=job.n, **options)

    rows = job.rows()
    outputs, seconds = timed(lambda: [tokens for row in rows for tokens in answer(row)])
    return Outcome(seconds, rows, VERSION, peak_bytes(), outputs=outputs)


if __name__ == "__main__":
    serve(run)
