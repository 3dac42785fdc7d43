"""OpenVINO GenAI's ContinuousBatchingPipeline, with int8 weights and an fp16 cache."""

from importlib.metadata import version

import numpy as np
import openvino
import openvino_genai as genai

from peers.job import Job, Outcome, Tokens, peak_bytes, serve, timed

Pipeline = genai.ContinuousBatchingPipeline
BLOCK = 32  # tokens in a block of its cache
VERSION = version("openvino-genai")


def cache_blocks(job: Job) -> int:
    """Room for all that can be in flight, shared or not. A larger cache only adds to its memory."""
    lengths = sorted(map(len, job.prompts))[-64:]  # a label's row leaves after one step
    return sum(length // BLOCK + 1 + job.n * (job.new_tokens // BLOCK + 2) for length in lengths)


def load(job: Job) -> Pipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks = cache_blocks(job)
    scheduler.max_num_batched_tokens = 1024 if job.kind in ("samples", "document") else 256
    # The prefix of `classify` fills no block, and is quicker without.
    scheduler.enable_prefix_caching = job.kind == "document"
    properties = {"INFERENCE_NUM_THREADS": job.threads, "KV_CACHE_PRECISION": "f16"}
    properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 64  # int8 activations; quicker than 32 or none
    return Pipeline(job.model, scheduler, "CPU", properties)


def generate(
    pipeline: Pipeline, prompts: list[Tokens], new: int, **options: object
) -> list[Tokens]:
    config = genai.GenerationConfig()
    for name, value in {"max_new_tokens": new, "ignore_eos": True, **options}.items():
        setattr(config, name, value)
    inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
    results = pipeline.generate(inputs, [config] * len(inputs))
    return [tokens for result in results for tokens in result.m_generation_ids]


def classify(pipeline: Pipeline, job: Job) -> Outcome:
    """It has no logit bias. A pattern confines the one token to a label or its first piece."""
    pattern = genai.StructuredOutputConfig(regex="|".join(job.labels))
    rows = job.rows()

    def first_tokens(prompts: list[Tokens]) -> list[Tokens]:
        return generate(pipeline, prompts, 1, structured_output_config=pattern)

    first_tokens([job.prompts[0][:4]])  # compiles the pattern
    outputs, seconds = timed(lambda: first_tokens([job.prompts[row] for row in rows]))
    pieces = pipeline.get_tokenizer().decode(outputs)
    labels = [next((x for x in job.labels if p and x.startswith(p)), None) for p in pieces]
    return Outcome(seconds, rows, VERSION, peak_bytes(), labels=labels)


def complete(pipeline: Pipeline, job: Job) -> list[Tokens]:
    options = {}
    if job.temperature:
        options = {"do_sample": True, "temperature": job.temperature, "num_return_sequences": job.n}
    if job.kind == "document":
        # The prefix goes first, so that the questions find it. Only whole blocks of it: with a
        # partly filled block in the cache, one question gets another's answer.
        generate(pipeline, [job.prompts[0][: job.shared - job.shared % BLOCK]], 1)
    return generate(pipeline, job.prompts, job.new_tokens, **options)


def run(job: Job) -> Outcome:
    pipeline = load(job)
    generate(pipeline, [job.prompts[0][-4:]], 2)
    if job.kind == "classify":
        return classify(pipeline, job)
    outputs, seconds = timed(lambda: complete(pipeline, job))
    return Outcome(seconds, job.rows(), VERSION, peak_bytes(), outputs=outputs)


if __name__ == "__main__":
    serve(run)
