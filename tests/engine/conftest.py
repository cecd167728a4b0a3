"""The tests here that import vLLM run it on the CPU preview, in this process."""

import os

import pytest


@pytest.fixture(scope="session")
def vllm_loaded():
    before = dict(os.environ)
    os.environ["VLLM_CC_CPU"] = "1"
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    assert current_platform.is_cpu()
    load_general_plugins()
    import vllm.v1.worker.gpu.model_runner  # noqa: F401

    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def own_environ(vllm_loaded):
    """Making a config sets variables, which must not reach other tests' servers."""
    before = dict(os.environ)
    os.environ.pop("VLLM_NO_USAGE_STATS")
    yield os.environ
    os.environ.clear()
    os.environ.update(before)
