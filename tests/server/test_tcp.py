import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support.serving import HOST, read_all, running_server

from rowmill.server.options import MAX_BODY_BYTES

JAVA_CLIENT = Path(__file__).parents[2] / "examples" / "java" / "Client.java"


def expected(server, prompt):
    body = {"prompt": prompt, "temperature": 0, "min_tokens": 12, "max_tokens": 12}
    return prompt + server.post("/v1/completions", body)[1]["choices"][0]["text"]


def test_the_reply_is_the_stripped_prompt_and_its_continuation(server):
    assert server.tcp("\ufeff  The kettle\r\n") == expected(server, "The kettle")


def test_silence_ends_a_request_and_a_newline_does_not(server):
    connection = server.connect(b"The lid\n", tcp=True)
    time.sleep(0.02)
    connection.sendall(b"was late")
    assert read_all(connection).decode() == expected(server, "The lid\nwas late")


def test_silence_before_the_first_byte_or_inside_a_character_does_not_end_a_request(server):
    data = "North \U0001f9ed".encode()
    late, split = server.connect(tcp=True), server.connect(data[:-2], tcp=True)
    time.sleep(0.6)
    late.sendall(data)
    split.sendall(data[-2:])
    assert read_all(late) == read_all(split) == expected(server, data.decode()).encode()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" \n", "empty"),
        (b"caf\xe9 au lait", "not UTF-8"),
        (b"moss " * 3000, "2,048 tokens"),
        (b"a" * (MAX_BODY_BYTES + 100_000), "4 MiB"),
    ],
    ids=["empty", "latin-1", "long", "large"],
)
def test_a_bad_request_gets_one_line_that_says_why(server, data, words):
    reply = server.tcp(data)
    assert reply.startswith("rowmill: error: ") and words in reply and reply.count("\n") == 1


@pytest.mark.parametrize(("flags", "distinct"), [((), 3), (("--seed", 1), 1)])
def test_connections_draw_their_own_samples_unless_a_seed_is_given(tiny_model, flags, distinct):
    sampled = ("--tcp-port", 0, "--temperature", 1, "--max-new-tokens", 12)
    with running_server(tiny_model, *sampled, *flags) as server:
        assert len({server.tcp("The kettle") for _ in range(3)}) == distinct


@pytest.mark.skipif(shutil.which("javac") is None, reason="there is no JDK")
def test_the_java_client_gets_fifty_answers_by_each_route(server, tmp_path):
    def served():
        routes = ("tcp", "/v1/completions")
        return [server.metric("rowmill_requests_total", route=r, status="200") or 0 for r in routes]

    subprocess.run(["javac", "-Xlint:all", "-Werror", "-d", tmp_path, JAVA_CLIENT], check=True)
    before = served()
    arguments = [HOST, str(server.port), str(server.tcp_port), "12"]
    command = ["java", "-cp", tmp_path, "Client", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=240)
    assert done.returncode == 0, done.stderr
    assert "TCP: 50 of 50 answered" in done.stdout and "HTTP: 50 of 50 answered" in done.stdout
    assert served() == [count + 50 for count in before]
