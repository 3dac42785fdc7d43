"""Runs llama.cpp's converter many times in one process, since it is slow to start."""

import json
import logging
import runpy
import subprocess
import sys
from pathlib import Path


def convert_all(source: Path, commands: list[list[str]], *, pre: str = "") -> None:
    """In another process, since the converter brings its own gguf package.

    It knows a pre-tokenizer by the ids of a sample text. For a tiny vocabulary, `pre` names one.
    """
    command = [sys.executable, __file__, str(source), pre]
    subprocess.run(command, input=json.dumps(commands), text=True, check=True)


def main() -> None:
    source, pre = Path(sys.argv[1]), sys.argv[2]
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.base import TextModel

    if pre:
        TextModel.get_vocab_base_pre = lambda *_: pre
    logging.disable(logging.WARNING)
    for command in json.load(sys.stdin):
        sys.argv[1:] = command
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main()
