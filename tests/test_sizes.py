import pytest

from rowmill.errors import RefusedError
from rowmill.sizes import parse_size


def test_sizes_are_read_as_people_type_them():
    assert [parse_size(size) for size in ("2GB", "1.5 gib", 7)] == [2 * 10**9, 3 * 2**29, 7]
    with pytest.raises(RefusedError, match="not a size"):
        parse_size("lots")
