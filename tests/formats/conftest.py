import pytest

from tests.ops.cases import reseed


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: more cases of a kind that `make test` samples; `make ci` runs them")


@pytest.fixture(autouse=True)
def _same_arrays_in_any_order():
    reseed()
