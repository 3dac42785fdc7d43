from contextlib import closing

import pytest

from rowmill.cluster.driver import Driver
from rowmill.engine.settings import EngineSettings


@pytest.fixture
def driver(tiny_model):
    with closing(Driver(EngineSettings(str(tiny_model), threads=1, cache_memory=2**22))) as driver:
        yield driver
