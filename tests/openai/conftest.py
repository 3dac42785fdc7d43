from functools import cache

import pytest
from support.chatting import Speaker, write_family


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """Given a family in chatting.TEMPLATES, its scripted model."""
    return cache(lambda family: Speaker(write_family(tmp_path_factory.mktemp("family"), family)))
