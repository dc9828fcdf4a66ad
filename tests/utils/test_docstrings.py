import doctest
import inspect

import pytest

from xentw import utils


@pytest.mark.parametrize("name", utils.__all__)
def test_each_function_documents_its_arguments_and_has_an_example_that_runs(name, tmp_path, monkeypatch):
    function = getattr(utils, name)
    for argument in inspect.signature(function).parameters:
        assert f"\n    {argument}: " in inspect.getdoc(function)

    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(function.__doc__, dict(function.__globals__), name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(example)
    assert outcome.attempted > 0
    assert outcome.failed == 0
