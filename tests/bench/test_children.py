import os
import sys

import pytest

from vllm_cc.harness.children import Child


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("assert False", "AssertionError"), ("raise ValueError('bad')", "ValueError: bad")],
)
def test_last_words_name_the_cause_after_a_harmless_error(tmp_path, failure, cause):
    program = f"print('ImportError: harmless', flush=True)\n{failure}"
    child = Child([sys.executable, "-c", program], os.environ, tmp_path / "log")
    assert child.process.wait() == 1
    assert child.last_words().splitlines()[-1] == cause
