import pytest

from tests.support import ranks


@pytest.fixture(scope="session", autouse=True)
def _stop_ranks():
    yield
    ranks.stop_all()
