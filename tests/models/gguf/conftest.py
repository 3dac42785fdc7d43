import pytest
from support.gguf_files import tiny_llama, write_gguf


@pytest.fixture(scope="session")
def tiny_contents(tiny_model):
    return tiny_llama(tiny_model)


@pytest.fixture(scope="session")
def tiny_gguf(tiny_contents, tmp_path_factory):
    """`tiny_model` as a file in F32. Don't change it."""
    return write_gguf(tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf", *tiny_contents)


@pytest.fixture
def changed(tiny_contents, tmp_path):
    """Writes that file with other keys or tensors. None takes one out."""

    def write(keys=None, tensors=None, name="tiny.gguf", **options):
        own = {n: t for n, t in (tiny_contents[1] | (tensors or {})).items() if t is not None}
        return write_gguf(tmp_path / name, tiny_contents[0] | (keys or {}), own, **options)

    return write
