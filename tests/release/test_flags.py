import re

import pytest

# A flag, with the lists of values that it takes.
SWITCH, TEXT, WHOLE, NUMBER = [[]], [["x"]], [["2"]], [["2"], ["0.5"]]
TEXTS = [["x"], ["x", "y", "z"]]


def one_of(words):
    return [[word] for word in words.split()]


MODEL = {
    "--model": TEXT,
    "--adapter": [["name=path"]],
    "--devices": [["cpu"], ["cpu", "cuda:0", "cuda:1"]],
    "--threads": WHOLE,
    "--cache-memory": one_of("2GB 256MiB 100kB 4096"),
    "--precision": one_of("int8 float32 bfloat16 float16"),
    "--backend": one_of("cpu torch reference transformers"),
}
GENERATION = {
    **dict.fromkeys(["--max-new-tokens", "--min-new-tokens", "--top-k", "--seed"], WHOLE),
    **dict.fromkeys(["--temperature", "--repetition-penalty"], NUMBER),
    "--top-p": one_of("1 0.5"),
    "--stop": TEXTS,
}
ROWS = {
    **dict.fromkeys(["--input", "--sheet", "--prompt", "--prompt-file", "--system"], TEXT),
    **dict.fromkeys(["--text-field", "--label-field", "--schema"], TEXT),
    **dict.fromkeys(["--limit", "--max-input-tokens", "-n", "--batch-size"], WHOLE),
    "--sample": [[], ["2"]],
    "--format": one_of("jsonl json csv tsv xlsx parquet txt"),
    "--encoding": one_of("utf-8 cp1251"),
    "--delimiter": one_of("; comma semicolon tab pipe space"),
    "--header-row": one_of("0 2"),
    "--raw": SWITCH,
    "--labels": TEXTS,
    "--label-mode": one_of("score generate"),
    "--pick": one_of("first logprob vote"),
}
QUESTIONS = dict.fromkeys(["-q", "--question", "--questions"], TEXT)
OUTPUT = dict.fromkeys(["-o", "--output", "--report"], TEXT)
HARDWARE = {"--hardware": one_of("T4 A40 A100 H100 H200 24GB,1008GB/s,165TFLOP/s")}
FLAGS = {
    "run": {
        **(MODEL | GENERATION | ROWS | OUTPUT),
        **dict.fromkeys(["--strict", "--restart", "--mock"], SWITCH),
        "--output-prefix": TEXT,
        "--ray": one_of("auto local 127.0.0.1:6379"),
        "--workers": WHOLE,
        "--timeout": NUMBER,
    },
    "serve": {
        **(MODEL | GENERATION),
        **dict.fromkeys(["--host", "--api-key", "--tcp-host", "--link-secret"], TEXT),
        **dict.fromkeys(["--port", "--tcp-port"], one_of("0 9000")),
        **dict.fromkeys(["--batch-size", "--max-queue", "--max-connections"], WHOLE),
        **dict.fromkeys(["--client-timeout", "--drain-timeout", "--timeout"], NUMBER),
        "--tcp-idle-ms": one_of("2 2.5"),
        "--role": one_of("prompt decoder"),
        "--link": [["127.0.0.1:1"], ["127.0.0.1:1", "127.0.0.1:2"]],
    },
    "ask": {
        **(MODEL | GENERATION | QUESTIONS | OUTPUT),
        **dict.fromkeys(["--check", "--whole"], SWITCH),
        "--max-input-tokens": WHOLE,
        "--encoding": one_of("cp1251"),
    },
    "plan": MODEL
    | GENERATION
    | ROWS
    | QUESTIONS
    | HARDWARE
    | {"--context": WHOLE, "--json": SWITCH},
    "sweep": {
        **(MODEL | HARDWARE),
        **dict.fromkeys(["--prompt-tokens", "--new-tokens", "--batch-size"], WHOLE),
        **dict.fromkeys(["--plot", "--url", "--api-key", "--served-model"], TEXT),
        **dict.fromkeys(["--distinct", "--json"], SWITCH),
        "-n": [["2"], ["1", "16", "32"]],
        "--top-p": one_of("1 0.5"),
    },
}
POSITIONALS = {"run": ["in.csv"], "plan": ["in.csv"], "ask": ["a.pdf", "b.md"]}

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
USUAL = {"--model": QWEN, "--max-new-tokens": 256, "--temperature": 0, "--seed": 0}
TASK = {"--sample": 48, "--text-field": "review", "--label-field": "label", "--pick": "first"}
DEFAULTS = {
    "run": USUAL | TASK | {"--timeout": 600},
    "serve": {
        **USUAL,
        "--host": "127.0.0.1",
        "--port": 8000,
        "--tcp-host": "127.0.0.1",
        "--tcp-idle-ms": 50,
        "--max-queue": 2048,
        "--max-connections": 1024,
        "--client-timeout": 30,
        "--drain-timeout": 60,
        "--timeout": 120,
    },
    "ask": USUAL | {"--max-new-tokens": 1024},
    "plan": USUAL | TASK | {"--context": 2048},
    "sweep": {
        "--model": QWEN,
        "-n": "1 16 32 64",
        "--prompt-tokens": 2048,
        "--new-tokens": 64,
        "--top-p": 1,
    },
}


@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_takes_the_values_that_it_took(name, command):
    """An unknown last flag stops the command, and the message lists every word that was unused."""
    words = [name, *POSITIONALS.get(name, [])]
    for flag, uses in FLAGS[name].items():
        for values in uses:
            words += [flag, *values]
    done = command(*words, "--no-such-flag")
    assert done.status == 2
    assert done.err.strip().endswith("unrecognized arguments: --no-such-flag")


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_of_one_value_or_none_does_not_take_the_next_word(name, command):
    """So the input may follow it."""
    single = {
        flag: uses[0]
        for flag, uses in FLAGS[name].items()
        if all(len(values) == len(uses[0]) for values in uses)
    }
    words = [word for flag, values in single.items() for word in (flag, *values, f"after{flag}")]
    err = command(name, *POSITIONALS.get(name, []), *words).err
    unused = err.partition("unrecognized arguments:")[2].split()
    assert unused == [f"after{flag}" for flag in single]


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_help_gives_the_same_defaults(name, command):
    done = command(name, "--help")
    assert done.status == 0
    entries = re.split(r"\n  (?=-)", done.out)[1:]
    for flag, default in DEFAULTS[name].items():
        [entry] = [e.partition("\n\n")[0] for e in entries if e.startswith(f"{flag} ")]
        value = re.escape(str(default))
        assert re.search(rf"(?s)default\b.*?(?<![\w.]){value}(\.0)?(?!\w|\.\d)", entry), entry
