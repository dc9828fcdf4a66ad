import inspect

import pytest

from xentw import utils


@pytest.mark.parametrize("name", utils.__all__)
def test_each_function_documents_its_arguments_and_has_an_example(name):
    function = getattr(utils, name)
    for argument in inspect.signature(function).parameters:
        assert f"\n    {argument}: " in inspect.getdoc(function)
    assert ">>> " in inspect.getdoc(function)  # which tests/test_docstrings.py runs
