import pytest

from tests.model_parallel import ranks


@pytest.fixture(scope="package", autouse=True)
def end_the_ranks():
    yield
    ranks.close_all()
