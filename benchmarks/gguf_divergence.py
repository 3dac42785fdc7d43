"""How far four bits are from float32: a GGUF file in llama.cpp and in rowmill, and int4.

python benchmarks/gguf_divergence.py --data DIR [--sides llama.cpp file int4 int8]

It is the mean KL on the tokens of quality.py. The answers of float32 and of llama.cpp are computed
once, and kept in the peers' folder.
"""

import argparse
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from comparison.install import BENCHMARKS, Peers
from divergence import TOKENS, cached, divergence, engine_logits, exact_logits, passage

from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native
from rowmill.models.digest import file_digest, text_digest
from rowmill.text.tokenizer import Tokenizer

SIDES = ("llama.cpp", "file", "int4", "int8")
MOST_OVER_LLAMA_CPP = {"file": 1.05, "int4": 1.25}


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
    with closing(load_native(settings)) as engine:
        return engine_logits(engine, tokens)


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
    tokens = passage(tokenizer, args.data)
    key = text_digest(args.model, repr(tokens))[:12]
    exact = cached(answers / f"fp32-{key}.npy", lambda: exact_logits(model, tokens))

    def logits(side: str) -> np.ndarray:
        if side in ("int4", "int8"):
            settings = EngineSettings(str(model), precision=side, threads=args.threads)
            return our_logits(settings, tokens)
        file = peers.gguf(args.model, args.quantisation)
        if side == "file":
            return our_logits(EngineSettings(str(file), threads=args.threads), tokens)
        return cached(
            answers / f"llama.cpp-{key}-{file_digest(file)[:12]}.npy",
            lambda: llama_logits(peers, file, tokenizer.decode(tokens), tokens, args.threads),
        )

    divergences, missed = {}, False
    for side in sorted(args.sides, key=SIDES.index):
        found = divergence(exact, logits(side))
        divergences[side] = found.mean_kl
        line = f"{side}: mean KL {found.mean_kl:.4f}, same top token {found.same_top:.1%}"
        if side in MOST_OVER_LLAMA_CPP and "llama.cpp" in divergences:
            ratio, most = divergences[side] / divergences["llama.cpp"], MOST_OVER_LLAMA_CPP[side]
            line += f", {ratio:.2f} times llama.cpp's KL (target: at most {most})"
            missed |= ratio > most
        print(line, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
