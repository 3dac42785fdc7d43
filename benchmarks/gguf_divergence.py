"""How far four bits are from float32: a GGUF file in llama.cpp and in rowmill, and int4.

python benchmarks/gguf_divergence.py --data DIR [--sides llama.cpp file int4 int8]

It is the mean KL on the tokens of quality.py. The answers of float32 and of llama.cpp are computed
once, and kept in the peers' folder.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from comparison.install import BENCHMARKS, Peers

from rowmill.backends.protocol import PAGE_SIZE
from rowmill.backends.step import Probe, Step
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native
from rowmill.models.digest import file_digest, text_digest
from rowmill.text.tokenizer import Tokenizer

FIRST_CHARACTER, TOKENS = 3000, 640
STEP_TOKENS = 64
SIDES = ("llama.cpp", "file", "int4", "int8")
MOST_OVER_LLAMA_CPP = {"file": 1.05, "int4": 1.25}


def exact_logits(model: Path, tokens: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return exact(torch.tensor([tokens])).logits[0].numpy()


def llama_logits(
    peers: Peers, file: Path, text: str, tokens: list[int], threads: int
) -> np.ndarray:
    """With the settings that the comparison gives its server."""
    output = peers.folder / "answers" / "logits.gguf"
    command = [peers.llama_program("llama-results"), "-m", file, "-p", text, "--output", output]
    command += ["-t", threads, "-c", 2 * TOKENS, "-fa", "on", "-ub", 512]
    with peers.log("llama-results").open("w") as log:
        subprocess.run(list(map(str, command)), stdout=log, stderr=log, check=True)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    output.unlink()
    if found["tokens"].tolist() != tokens:
        raise RuntimeError("llama.cpp split the text into other tokens.")
    return found["logits"].reshape(len(tokens), -1)


def our_logits(settings: EngineSettings, tokens: list[int]) -> np.ndarray:
    rows = []
    with closing(load_native(settings)) as engine:
        whole_head = Probe(tuple(range(engine.shape.vocabulary)))
        for start in range(0, TOKENS, STEP_TOKENS):
            stop, pages = start + STEP_TOKENS, [range(TOKENS // PAGE_SIZE)]
            lists = (tokens[start:stop], range(start, stop), [0, STEP_TOKENS], pages, [0], [], [])
            arrays = (np.array(values, np.int32) for values in (*lists, range(STEP_TOKENS)))
            answers = engine.backend.run(Step(*arrays, (whole_head,) * STEP_TOKENS))()
            rows += [np.array(answer.logits, np.float32) for answer in answers]
    return np.stack(rows)


def kept(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path.with_suffix(".partial.npy"), compute())
        path.with_suffix(".partial.npy").replace(path)
    return np.load(path)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of gpl-3.txt")
    add("--peers-dir", type=Path, default=BENCHMARKS.parent / ".peers")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--quantisation", default="Q4_K_M")
    add("--sides", nargs="*", choices=SIDES, default=SIDES[:3], help="file is rowmill on the file")
    add("--threads", type=int, default=1)
    args = parser.parse_args()

    peers = Peers(args.peers_dir.resolve())
    model, answers = peers.checkpoint(args.model), peers.folder / "answers"
    tokenizer = Tokenizer(model)
    tokens = tokenizer.encode((args.data / "gpl-3.txt").read_text("utf-8")[FIRST_CHARACTER:])[
        :TOKENS
    ]
    key = text_digest(args.model, repr(tokens))[:12]
    expected = log_softmax(kept(answers / f"fp32-{key}.npy", lambda: exact_logits(model, tokens)))

    def logits(side: str) -> np.ndarray:
        if side in ("int4", "int8"):
            settings = EngineSettings(str(model), precision=side, threads=args.threads)
            return our_logits(settings, tokens)
        file = peers.gguf(args.model, args.quantisation)
        if side == "file":
            return our_logits(EngineSettings(str(file), threads=args.threads), tokens)
        return kept(
            answers / f"llama.cpp-{key}-{file_digest(file)[:12]}.npy",
            lambda: llama_logits(peers, file, tokenizer.decode(tokens), tokens, args.threads),
        )

    divergences, missed = {}, False
    for side in sorted(args.sides, key=SIDES.index):
        found = log_softmax(logits(side))
        divergences[side] = (np.exp(expected) * (expected - found)).sum(-1).mean()
        same_top = np.mean(expected.argmax(-1) == found.argmax(-1))
        line = f"{side}: mean KL {divergences[side]:.4f}, same top token {same_top:.1%}"
        if side in MOST_OVER_LLAMA_CPP and "llama.cpp" in divergences:
            ratio, most = divergences[side] / divergences["llama.cpp"], MOST_OVER_LLAMA_CPP[side]
            line += f", {ratio:.2f} times llama.cpp's KL (target: at most {most})"
            missed |= ratio > most
        print(line, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
