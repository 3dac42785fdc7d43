import pytest
from support.tokenizer_families import WRITERS

from rowmill.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """In each of them, token 1 is the start token and token 2 ends a turn."""
    tokenizers = {}
    for name, write in WRITERS.items():
        write(folder := tmp_path_factory.mktemp(name))
        tokenizers[name] = Tokenizer(folder)
    return tokenizers


@pytest.fixture(scope="session", params=WRITERS)
def tokenizer(request, families):
    return families[request.param]
