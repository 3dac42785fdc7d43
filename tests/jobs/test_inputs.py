"""Which files a folder or a glob stands for, and in which order."""

import os
from pathlib import Path

import pytest

from rowmill.errors import RefusedError
from rowmill.jobs.inputs import find_files

TREE = ["A.csv", "b [1].csv", "part-2.CSV", "part-10.csv", "sub/deep/x.csv", "sub/y.txt", "z.csv"]
LITTER = [".hidden.csv", ".git/x.csv", "~$A.csv", "Thumbs.db", "__MACOSX/A.csv", "sub/_SUCCESS"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*reversed(TREE), *LITTER]:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).touch()


def found(*inputs):
    return [file.name.removeprefix("d/") for file in find_files(inputs).values()]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["d"], TREE),
        (["./d/"], TREE),
        (["d/**"], TREE),
        (["d/*.csv"], [*TREE[:4], "z.csv"]),
        (["d/**/*.csv"], [name for name in TREE if name != "sub/y.txt"]),
        (["*/s?b/*.txt"], ["sub/y.txt"]),
        (["d/[az].csv"], ["A.csv", "z.csv"]),
        (["d/.h*"], [".hidden.csv"]),
        (["d/z.csv", "d/b [1].csv", "d/~$A.csv"], ["z.csv", "b [1].csv"]),
        (["d/z.csv", "d"], ["z.csv", *TREE[:-1]]),
    ],
)
def test_each_file_comes_once_in_a_file_managers_order(inputs, expected):
    assert found(*inputs) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [("d/*.pdf", "No file matches"), ("out.csv", "no file out.csv.*-o"), ("empty", "has no file")],
)
def test_a_name_that_stands_for_nothing_is_refused(name, words):
    Path("empty").mkdir()
    with pytest.raises(RefusedError, match=words):
        found("d", name)


def test_a_name_is_never_a_formula_or_standard_input():
    for name in ("-", "=1+1.txt", "~me.txt"):
        Path(name).touch()
    assert found("[!d]*") == ["./-", "./=1+1.txt", "./~me.txt"]


@posix
@pytest.mark.parametrize("name", ["d", "d/**/*"])
def test_links_are_followed_once_and_loops_end(name):
    Path("other").mkdir()
    Path("other/o.csv").touch()
    Path("outside.csv").touch()
    links = {"sub/up": "..", "sub/top": "../..", "zz": "../other", "zz/back": "../d/sub"}
    for link, target in links.items():
        Path("d", link).symlink_to(target)
    assert found(name) == [*TREE, "zz/o.csv"]


@posix
def test_a_broken_link_or_a_pipe_is_reported_and_never_opened():
    Path("d/self.csv").symlink_to("self.csv")
    os.mkfifo("d/pipe.csv")
    problems = [file.name for file in find_files(["d"]).values() if file.problem]
    assert problems == ["d/pipe.csv", "d/self.csv"]
