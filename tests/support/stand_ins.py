"""`rowmill serve` over an engine that a test can follow: python stand_ins.py LOADER serve ..."""

import os
import sys
import time
from pathlib import Path

STEP_SECONDS = 0.01
DIVIDER = 0
FATAL = (7, 7, 7)


def program(loader):
    """For `running_server`."""
    return (__file__, loader.__name__)


def loading_with(loader):
    """In place of `planning.launch.WorkerSpec`, so that every worker uses `loader`."""
    from rowmill.executors.protocol import WorkerSpec

    return lambda settings, _: WorkerSpec(settings, loader)


def poisonable(settings):
    """The real engine, whose process dies of a prompt that says "poison"."""
    from rowmill.executors.loader import load_native

    engine = load_native(settings)
    add = engine.add

    def fragile_add(request):
        if "poison" in engine.tokenizer.decode(request.prompt):
            os._exit(70)
        add(request)

    engine.add = fragile_add
    return engine


def talkative(settings):
    from rowmill.executors.mock import MockEngine

    print("Loading...", flush=True)
    return MockEngine(settings)


def paced(settings):
    """The real engine, slow enough to be caught at work. The prompt FATAL crashes it."""
    from rowmill.executors.loader import load_native

    engine = load_native(settings)
    step, add = engine.step, engine.add

    def slow_step():
        time.sleep(STEP_SECONDS)
        return step()

    def fragile_add(request):
        assert request.prompt != FATAL
        add(request)

    engine.step, engine.add = slow_step, fragile_add
    return engine


def reciting(settings):
    """Given a prompt of some tokens and DIVIDER, it says those tokens, and then its end token."""
    import numpy as np
    from support.scripted import scripted_engine

    from rowmill.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(settings.model)

    def logits(adapter, tokens):
        length = tokens.index(DIVIDER)
        row = np.zeros(384)
        row[(*tokens[:length], tokenizer.end_token)[len(tokens) - length - 1]] = 50
        return row

    ends = [tokenizer.end_token]
    return scripted_engine(logits, vocabulary=384, tokenizer=tokenizer, end_tokens=ends)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    from support import stand_ins

    from rowmill.cli.main import main
    from rowmill.planning import launch

    launch.WorkerSpec = loading_with(getattr(stand_ins, sys.argv[1]))
    sys.exit(main(sys.argv[2:]))
