"""From a command line, a file or a variable to vLLM's config."""

import sys

import pytest

from tests.conftest import has_gpu
from vllm_cc.errors import CcError
from vllm_cc.policy.settings import read_settings

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
OFFLOAD = ("--kv-offloading-size", "1")
TRANSFER, CONNECTOR = "--kv-transfer-config", "OffloadingConnector"
STOCK_ROUTE = ("--cc-variant", "no-kv-route")
LOADER_OPTIONS = "--model-loader-extra-config"


def plan_in(config):
    from vllm_cc.engine.startup.config import plan_of

    return plan_of(config)


@pytest.mark.parametrize("command", ["serve", "latency", "throughput"])
def test_the_flags_work_on_each_command(config_for, own_environ, command):
    plan = plan_in(config_for("--cc-aware", "--cc_mode=on", command=command))
    assert "v10c" in plan.switches
    assert own_environ["VLLM_CONFIDENTIAL_COMPUTE"] == own_environ["VLLM_NO_USAGE_STATS"] == "1"


def test_the_sizes_that_vllm_chose_are_not_taken_for_the_users(own_environ, seeded_model):
    from vllm import EngineArgs

    own_environ.update(VLLM_CC_AWARE="1", VLLM_CC_MODE="on")
    args = EngineArgs(model=str(seeded_model()))
    assert all("wide-graphs" in plan_in(args.create_engine_config()).switches for _ in range(2))


def test_variables_work_for_the_llm_class(own_environ, seeded_model):
    from vllm import EngineArgs

    own_environ.update(VLLM_CC_AWARE="true", VLLM_CC_MODE="on", VLLM_CC_VARIANT="sync")
    args = EngineArgs(model=str(seeded_model()), additional_config={"mine": 1})
    for _ in range(2):
        config = args.create_engine_config()
        assert plan_in(config).async_scheduling is config.scheduler_config.async_scheduling is False
        assert config.additional_config["mine"] == 1


@pytest.mark.parametrize(
    ("text", "environ", "switches"),
    [
        ("cc-aware: true\ncc-mode: on", {}, "default"),
        ("cc_aware: 'yes'\r\ncc_mode: \"on\"\r\n", {}, "default"),
        ("\ufeffcc-mode: ON\ncc-variant: [v1, v10c]\nseed: 3", {}, {"v1", "v10c"}),
        ("cc-mode: on\ncc-variant: v1, sync\ncc-drain-timeout: 0.5", {}, {"v1", "sync"}),
        ("cc-mode: on\ncc-variant: none", {}, set()),
        ("cc-mode: on\ncc-variant:", {}, "default"),
        ("cc-aware: false", {"VLLM_CC_AWARE": "1", "VLLM_CC_MODE": "on"}, None),
        ("no-cc-aware: true", {"VLLM_CC_AWARE": "1", "VLLM_CC_MODE": "on"}, None),
    ],
)
def test_yaml_as_people_write_it(config_for, own_environ, tmp_path, text, environ, switches):
    from vllm_cc.policy.switches import DEFAULT

    own_environ.update(environ)
    (tmp_path / "c.yaml").write_text(text)
    plan = plan_in(config_for("--config", str(tmp_path / "c.yaml")))
    expected = DEFAULT - {"kv-route"} if switches == "default" else switches
    assert (plan and plan.switches) == expected


@pytest.mark.parametrize(
    "flags",
    [
        ("--max-cudagraph-capture-size", "64"),
        ("--cudagraph-capture-sizes", "8", "16"),
        ("-cc.max_prefill_cudagraph_capture_tokens", "64"),
        ("--compilation-config", '{"prefill_cudagraph_capture_token_sizes": []}'),
        ("--compilation-config", '{"cudagraph_capture_sizes": [8]}'),
    ],
)
def test_graph_sizes_that_you_set_are_not_widened(config_for, flags):
    switches = plan_in(config_for("--cc-mode", "on", *flags)).switches
    assert "mixed-graphs" in switches and "wide-graphs" not in switches


def test_the_command_line_wins_over_the_file(config_for, tmp_path):
    (tmp_path / "c.yaml").write_text("cc-aware: true\ncc-mode: on")
    assert plan_in(config_for("--config", str(tmp_path / "c.yaml"), "--no-cc-aware")) is None


@pytest.mark.parametrize(
    ("flags", "lines"), [((), 0), (("--no-cc-aware",), 0), (("--cc-aware",), 1)]
)
def test_without_cc_nothing_changes(config_for, own_environ, monkeypatch, flags, lines):
    from vllm_cc.engine.startup import config

    logged = []
    for method in ("info", "info_once", "warning", "warning_once"):
        monkeypatch.setattr(config.logger, method, lambda *words: logged.append(words))
    made = config_for(*flags)
    assert made.additional_config == {} and made.scheduler_config.async_scheduling
    assert not {"VLLM_CONFIDENTIAL_COMPUTE", "VLLM_NO_USAGE_STATS"} & own_environ.keys()
    assert len(logged) == lines


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--cc-variant", "v5,v10c"), "v5 and v10c conflict"),
        (("--cc-variant", "v3"), "does not describe v3"),
        (("--cc-mode", "off"), "use --no-cc-aware"),
        (("--cc-drain-timeout", "soon"), "number of seconds"),
    ],
)
def test_a_bad_flag_is_refused_while_parsing(parser, capsys, flags, cause):
    with pytest.raises(SystemExit):
        parser.parse_args(["serve", "no-such-model", *flags])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "threshold", "policy"),
    [
        ((), 2, "recompute"),
        ((TRANSFER, '{"kv_connector_extra_config": {"store_threshold": 1}}'), 1, "recompute"),
        ((TRANSFER, '{"kv_load_failure_policy": "fail"}'), 2, "fail"),
        ((f"{TRANSFER}.kv_load_failure_policy", "fail"), 2, "fail"),
    ],
)
def test_offload_gets_our_choices_unless_the_user_made_them(config_for, given, threshold, policy):
    transfer = config_for("--cc-mode", "on", *OFFLOAD, *given).kv_transfer_config
    assert (transfer.kv_connector, transfer.kv_load_failure_policy) == (CONNECTOR, policy)
    assert transfer.kv_connector_extra_config["store_threshold"] == threshold


@pytest.mark.parametrize(
    ("shape", "given", "threshold"),
    [
        ("tiny-mamba", (), 2),
        ("tiny-mamba", STOCK_ROUTE, 1),
        (
            "tiny-mamba",
            (*STOCK_ROUTE, f"{TRANSFER}.kv_connector_extra_config.store_threshold=3"),
            3,
        ),
        ("tiny", STOCK_ROUTE, 2),
        ("tiny-windowed", (), 2),
        ("tiny-windowed", STOCK_ROUTE, 1),
    ],
)
def test_no_threshold_of_ours_keeps_a_mamba_state_or_a_window_out(
    config_for, monkeypatch, shape, given, threshold
):
    from vllm_cc.engine.cpu_preview import platform
    from vllm_cc.engine.startup import config as planning

    # Only a config is made, so what needs a GPU is no obstacle.
    monkeypatch.setattr(platform, "_refuse_what_needs_kernels", lambda config: None)
    monkeypatch.setattr(planning, "check_features", lambda config, environ, cc: [])
    config = config_for("--cc-mode", "on", *OFFLOAD, *given, shape=shape)
    assert config.kv_transfer_config.kv_connector_extra_config["store_threshold"] == threshold
    shown = [row.value for row in plan_in(config).decisions if row.setting == "store_threshold"]
    assert shown == [str(threshold)]


def test_naming_the_failure_policy_asks_for_no_plan(parser, own_environ):
    from vllm import EngineArgs

    args = parser.parse_args(["serve", "model", TRANSFER, '{"kv_load_failure_policy": "fail"}'])
    assert not read_settings(EngineArgs.from_cli_args(args).additional_config["vllm_cc"], {}).aware


@pytest.mark.parametrize(
    ("size", "cause"),
    [("100000", r"needs 100000.00 GiB .* only [\d.]+ GiB is available"), ("0", "above 0, not 0")],
)
def test_an_impossible_offload_pool_is_refused(config_for, size, cause):
    with pytest.raises(CcError, match=cause):
        config_for("--cc-mode", "on", "--kv-offloading-size", size)


@pytest.mark.parametrize(
    ("flags", "load_format", "why"),
    [
        ((), "cc_pool", "through a pool"),
        ((LOADER_OPTIONS, '{"contexts": 2}'), "cc_pool", "through a pool"),
        (("--load-format", "safetensors"), "safetensors", "you set it"),
        ((LOADER_OPTIONS, '{"enable_multithread_load": true}'), "auto", "for the stock loader"),
        (("--cc-variant", "no-pool-loader"), "auto", None),
    ],
)
def test_our_loader_is_picked_unless_the_user_chose(config_for, flags, load_format, why):
    config = config_for("--cc-mode", "on", *flags)
    plan = plan_in(config)
    assert config.load_config.load_format == load_format
    assert ("pool-loader" in plan.switches) == (load_format == "cc_pool")
    rows = [row for row in plan.decisions if row.setting == "load format"]
    assert [why in row.reason for row in rows] == [True] * bool(why)


def test_a_bad_loader_option_is_refused_before_any_worker_starts(config_for):
    with pytest.raises(CcError, match="staging: expected a size"):
        config_for("--cc-mode", "on", LOADER_OPTIONS, '{"staging": "lots"}')


@pytest.mark.parametrize(
    ("flags", "parsed"),
    [(("--cc-mode=on",), False), (("--cc-aware", "--async-scheduling"), True), ((), None)],
)
def test_sync_scheduling_in_a_file_wins_but_stock_is_left_as_it_is(parser, tmp_path, flags, parsed):
    (tmp_path / "c.yaml").write_text("async-scheduling: false")
    args = parser.parse_args(["serve", "model", "--config", str(tmp_path / "c.yaml"), *flags])
    assert args.async_scheduling is parsed


def test_an_explicit_scheduling_flag_wins(config_for):
    config = config_for("--cc-mode", "on", "--cc-variant", "sync", "--async-scheduling")
    assert config.scheduler_config.async_scheduling


@pytest.mark.parametrize(
    ("flags", "what"), [(("--dtype", "float16"), "float16"), (OFFLOAD, "KV offload")]
)
def test_the_preview_refuses_what_it_cannot_run(config_for, flags, what):
    with pytest.raises(CcError, match=f"CPU preview .* can't run {what}"):
        config_for(*flags)


def test_a_refused_command_shows_its_reason_and_other_errors_their_traceback(monkeypatch, capsys):
    from vllm_cc.engine.startup.refusals import show_without_traceback

    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    show_without_traceback.__wrapped__()
    for kind in (CcError, KeyError):
        with pytest.raises(kind) as raised:
            raise kind("the cause")
        sys.excepthook(kind, raised.value, raised.tb)
    assert capsys.readouterr().err.startswith("vllm-cc: error: the cause\nTraceback")
