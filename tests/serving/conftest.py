import pytest

from tests.support.publishing import Publisher, make_config
from tests.support.replica import serve

__all__ = ["serve"]


@pytest.fixture
def toy(tmp_path):
    """A model whose champion is version 1."""
    publisher = Publisher(make_config(tmp_path))
    publisher.promote()
    return publisher


@pytest.fixture
def client(serve, toy):
    return serve(toy.config)
