import openai
import pytest

from tests.engine import faults
from tests.host.nvml_stand_in import build_nvml
from tests.servers import serving


@pytest.mark.parametrize(
    ("fault", "cause"), [("stuck", "took over 3 s"), ("failing", "the secure channel broke")]
)
def test_a_bad_download_ends_the_server_with_an_error(tmp_path, seeded_model, fault, cause):
    """The plan also comes from detection here, and the flags from a file."""
    faults.install(tmp_path)
    (tmp_path / "serve.yaml").write_text("cc-aware: true\ncc-drain-timeout: 3\n")
    armed = tmp_path / "armed"
    environ = {"FAULT": fault, "FAULT_ARMED": str(armed), "PYTHONPATH": str(tmp_path)}
    environ |= build_nvml(tmp_path, MULTI_GPU=1)
    with serving(tmp_path, "--config", "serve.yaml", model=seeded_model(), **environ) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)
        request = {"model": server.model, "prompt": [5, 6, 7], "max_tokens": 2}
        assert client.completions.create(**request).usage.completion_tokens == 2
        assert [s.labels["mode"] for s in server.metrics() if s.name == "vllm_cc:info"] == ["ppcie"]
        armed.touch()
        with pytest.raises(openai.APIError):
            client.completions.create(**request)
        assert not server.is_healthy()
        assert server.process.wait(120) != 0
        assert cause in server.output()
