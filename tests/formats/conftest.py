import pytest

from tests.ops.cases import reseed


@pytest.fixture(autouse=True)
def _same_arrays_in_any_order():
    reseed()
