"""Each way of giving a setting of ours takes effect, or is refused by name."""

import pytest

from tests.conftest import has_gpu
from vllm_cc.errors import CcError
from vllm_cc.policy.settings import read_settings

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
]
EXTRA = "--additional-config"
ON, OFF = '{"vllm_cc": {"aware": true}}', '{"vllm_cc": {"aware": false}}'


@pytest.fixture
def parse(parser, tmp_path, seeded_model):
    def parse(text, *flags, joined=False):
        (file := tmp_path / "serve.yaml").write_bytes(text.encode(errors="surrogateescape"))
        config = [f"--config={file}"] if joined else ["--config", str(file)]
        return parser.parse_args(["serve", str(seeded_model()), *config, *flags])

    return parse


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    ("text", "flags", "aware"),
    [
        ("cc-aware: true", (), True),
        ("cc-aware: false", ("--cc-mode", "on"), True),
        ("cc-aware: false", ("--cc_mod=on",), True),
        ("no-cc-aware: true", ("--cc-variant", "sync"), True),
        ("cc-aware: false", (EXTRA, ON), True),
        ("cc-aware: false", (f"{EXTRA}.vllm_cc.mode", "on"), True),
        (f"additional-config: {OFF}", ("--cc-mode", "on"), True),
        (f"additional-config: {ON}", (EXTRA, '{"mine": 1}'), True),
        (f"additional-config: '{ON}'", (f"{EXTRA}.mine=1",), True),
        ("", ("--cc-aware",), True),
        ("# nothing yet\n", (), False),
        ("cc-aware: true", (EXTRA, OFF), False),
        ("cc-aware: false", ("--cc-mode", "auto"), False),
        ("cc-aware: false\ncc-mode: on", (), False),
        ("cc-aware: true", ("--cc-mode", "on", "--no-cc-aware"), False),
    ],
)
def test_the_command_line_wins_over_the_file(parse, text, flags, aware, joined):
    from vllm import EngineArgs

    given = EngineArgs.from_cli_args(parse(text, *flags, joined=joined)).additional_config
    assert read_settings(given.get("vllm_cc", {}), {}).aware is aware


@pytest.mark.parametrize(
    ("text", "flags", "variable", "manifest_only"),
    [
        ("cc-attest: true", (), "off", False),
        ("cc_attest: Manifest", (), "", True),
        ("cc-attest: off", (), "1", None),
        ("cc-attest: false", ("--cc-attest",), "", False),
        ("cc-attest: on", ("--cc_attest=off",), "", None),
        ("cc-attest: on", (f"{EXTRA}.vllm_cc.attest", "manifest"), "", True),
        ("cc-aware: false", (), "manifest", True),
    ],
)
def test_attestation_has_the_same_precedence(
    parse, monkeypatch, text, flags, variable, manifest_only
):
    from vllm import EngineArgs

    from vllm_cc.engine.attest.options import read_options

    monkeypatch.setenv("VLLM_CC_ATTEST", variable)
    given = EngineArgs.from_cli_args(parse(text, *flags, joined=True)).additional_config
    asked = read_options(given["vllm_cc"])
    assert (asked and asked.manifest_only) == manifest_only


def test_the_rest_of_a_file_after_an_equals_sign_is_read_too(parse):
    text = "seed: 7\ncc-aware: false\nasync-scheduling: false"
    args = parse(text, "--cc-mode=on", joined=True)
    assert (args.seed, args.async_scheduling) == (7, False)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("cc-aware: maybe", (), "cc-aware in "),
        ("cc-aware:", (), "cc-aware in "),
        ("cc-mode: false", (), "--cc-mode"),
        ("cc-aware:true", (), "serve.yaml should have a `name: value`"),
        ("- cc-aware", (), "serve.yaml should have"),
        ("on: cc-aware", (), "serve.yaml should have"),
        ("cc-aware: [", (), "cannot read"),
        ("cc-aware: \udcff", (), "cannot read"),
        ("cc-aware: true\ncc_aware: false", (), "sets cc-aware twice"),
        ("cc-aware: true\nseed: 1\ncc-aware: no", (), "sets cc-aware twice"),
        ("cc-awre: true", (), "cc-awre"),
        ("CC-Aware: false", (), "Did you mean cc-aware?"),
        ("cc-variants: []", (), "Did you mean cc-variant?"),
        ("cc-attest: maybe", (), "cc-attest in "),
        ("cc-attest:", (), "cc-attest in "),
        ("cc-attest: true\ncc_attest: false", (), "sets cc-attest twice"),
        ("cc-atest: true", (), "cc-atest"),
        ("cc-atest: false", (), "Did you mean cc-attest?"),
        ("config: other.yaml", (), "can't include another"),
        ("seed: 1", ("--config=other.yaml",), "--config once"),
    ],
)
def test_a_bad_file_is_refused_by_name(parse, capsys, text, flags, cause):
    with pytest.raises(SystemExit):
        parse(text, *flags)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["absent.yaml", "serve.json", ""])
def test_a_file_that_cannot_be_read_is_refused(parser, capsys, name):
    with pytest.raises(SystemExit):
        parser.parse_args(["serve", "model", f"--config={name}"])
    assert f"{name}'" in capsys.readouterr().err


@pytest.fixture
def configure(own_environ, seeded_model):
    from vllm import EngineArgs

    def configure(environ=(), extra=()):
        own_environ.update(environ)
        return EngineArgs(str(seeded_model()), additional_config=dict(extra)).create_engine_config()

    return configure


@pytest.mark.parametrize(
    "name",
    ["VLLM_CC_AWRE", "VLLM_CCAWARE", "vllm_cc_aware", "CC_AWARE", "VLM_CC_MODE", "VLLM_CC_ATEST"],
)
def test_a_misspelt_variable_is_refused(configure, name):
    with pytest.raises(CcError, match=f"{name} is not .* Did you mean VLLM_CC_(AWARE|MODE|ATTEST)"):
        configure({name: "on"})


@pytest.mark.parametrize("key", ["vllm-cc", "VLLM_CC", "vllmcc", "cc_aware", "vllm_cc_mode"])
def test_a_misspelt_key_of_additional_config_is_refused(configure, key):
    with pytest.raises(CcError, match=f"additional_config has '{key}'"):
        configure(extra={key: {"aware": True}})


def test_other_programs_names_are_left_alone(configure):
    environ = {"VLLM_CC_MODEL": "Qwen", "VLLM_CC_PORT": "1", "CC_MODE": "on", "CC": "gcc"}
    environ |= {"VLLM_CC_LATEST": "v3", "VLLM_CC_ATTEST_PORT": "tcp://127.0.0.1:1"}
    extra = {"vllm": 1, "mode": 1, "vllm_ascend": 1}
    assert configure(environ, extra).additional_config == extra


@pytest.mark.parametrize("value", ["", "maybe"])
def test_a_bad_value_for_attestation_is_refused(configure, value):
    with pytest.raises(CcError, match="--cc-attest: expected on, manifest or off"):
        configure(extra={"vllm_cc": {"attest": value}})


def test_only_a_setting_that_needs_the_plan_says_that_it_has_none(vllm_loaded, monkeypatch):
    from vllm_cc.engine.startup import near_misses

    said = []
    monkeypatch.setattr(near_misses.logger, "warning", lambda text, names: said.append(names))
    near_misses.check({}, {"VLLM_CC_MODE": "auto", "VLLM_CC_ATTEST": "manifest"})
    assert said == ["--cc-mode"]
