import pytest

from rowmill.errors import RefusedError
from rowmill.server.options import ServerOptions


def test_a_pinned_model_is_named_without_its_revision():
    options = ServerOptions("owner/model@abc123")
    assert options.names == ("owner/model",) and options.shown(options.model) == "owner/model"


@pytest.mark.parametrize("origin", ["*", "null", "shop.example", "https://shop.example/cart"])
def test_an_origin_must_name_one_site(origin):
    with pytest.raises(RefusedError, match="--allow-origin takes"):
        ServerOptions("model", allow_origin=[origin])
