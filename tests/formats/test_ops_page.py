import onnx
import pytest

from tests.formats.ops_page import PAGE, render


def test_the_page_of_ops_is_current():
    page = PAGE.read_text()
    if f"onnx {onnx.__version__} has" not in page:
        pytest.skip("the page counts the ops and tests of another version of onnx")
    assert page == render(), "Run: python -m tests.formats.ops_page"
