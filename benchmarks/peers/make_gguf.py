"""Run llama.cpp's own converter, mended in two places. The first argument is its folder."""

import runpy
import sys
from pathlib import Path
from typing import Any


def main() -> None:
    source = Path(sys.argv.pop(1))
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    from conversion.base import TextModel
    from conversion.gpt2 import GPT2Model

    modify = GPT2Model.modify_tensors

    def skip_masks(model: Any, tensor: Any, name: str, layer: int | None) -> Any:
        return [] if name.endswith(".attn.bias") else modify(model, tensor, name, layer)

    # It fails on the causal masks in GPT-2's checkpoint, and on the random checkpoint's borrowed
    # tokenizer. Prompts arrive as token ids, so it doesn't matter how text would be split.
    GPT2Model.modify_tensors = skip_masks
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main()
