import base64
import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vllm_cc.errors import CcError
from vllm_cc.valve.link import values
from vllm_cc.valve.link.config import load_config


def key(number):
    return base64.b64encode(bytes([number]) * 32).decode()


def node(name, number):
    return (
        f"[node {name}]\npublic_key = {key(number)}\n"
        f"endpoint = 192.0.2.{number}\naddress = 10.77.0.{number}\n"
    )


SAMPLE = "[link]\nversion = 1\nrate = 100 Mbit/s\n" + node("a", 1) + node("b", 2)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "link.conf"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def test_sample(load):
    config = load(SAMPLE)
    assert (config.rate, config.cell_size, config.tick_nanoseconds) == (10**8, 1400, 112_000)
    assert [(each.name, str(each.endpoint), str(each.address)) for each in config.nodes] == [
        ("a", "192.0.2.1:7440", "10.77.0.1"),
        ("b", "192.0.2.2:7440", "10.77.0.2"),
    ]
    assert config.nodes[1].public_key == bytes([2]) * 32


def test_the_manuals_example_is_valid(load):
    manual = (Path(__file__).parents[3] / "docs" / "link.md").read_text()
    assert len(load(re.search(r"```ini\n(.*?)```", manual, re.DOTALL)[1]).nodes) == 2


SAME_AS_SAMPLE = {
    "windows": b"\xef\xbb\xbf" + SAMPLE.replace("\n", "\r\n").encode(),
    "utf-16": SAMPLE.encode("utf-16"),
    "latin-1 comment": "# f\xfcr uns\n".encode("latin-1") + SAMPLE.encode(),
    "indented": SAMPLE.replace("\n", " \n\t  "),
    "comments": SAMPLE.replace("\n", "  # note\n; another = note\n\n"),
    "colons": SAMPLE.replace(" = ", ": "),
    "no spaces": SAMPLE.replace(" = ", "="),
    "no-break spaces": SAMPLE.replace(" ", "\xa0"),
    "toml": re.sub(r"= (.*)", r'= "\1"', SAMPLE).replace("[node ", "[nodes."),
    "curly quotes": re.sub(r"= (.*)", "= \u201c\\1\u201d", SAMPLE),
    "wireguard": SAMPLE.replace("public_key", "PublicKey").replace("77.0.1", "77.0.1/24"),
    "capitals": SAMPLE.replace("[link]", "[Link]").replace("[node a]", '[Node "A"]'),
    "no heading": SAMPLE.replace("[link]\nversion = 1\n", ""),
    "unpadded key": SAMPLE.replace("=\n", "\n"),
    "port": SAMPLE.replace("192.0.2.1", "192.0.2.1:7440"),
}


@pytest.mark.parametrize("form", SAME_AS_SAMPLE)
def test_forms_that_people_type(load, form):
    assert load(SAME_AS_SAMPLE[form]) == load(SAMPLE)


RATES = """100M, 100m, 100 Mbps, 100mbit, 100 Mb/s, 100 MBit/s, 0.1 Gbit/s, 12.5 MB/s, 12.5MBps,
100_000 kbit/s, 100 megabits/sec, 100000000 bps, 100 Mbit per second"""


@pytest.mark.parametrize("text", re.split(r",\s", RATES))
def test_rates(text):
    assert values.parse_rate(text) == pytest.approx(10**8)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[2001:db8::1]:9", "[2001:db8::1]:9"),
        ("[2001:db8::1]", "[2001:db8::1]:7440"),
        ("2001:db8::1", "[2001:db8::1]:7440"),
        ("localhost:9", "127.0.0.1:9"),
    ],
)
def test_endpoints(text, expected):
    assert str(values.parse_endpoint(text)) == expected


@pytest.mark.parametrize("text", ["120", "120s", "2m", "2 min", "2 Minutes"])
def test_rekey(text):
    assert values.parse_rekey(text) == 120


GATEWAY = "gateway_interface = eth1\ngateway_address = "
MISTAKES = [
    ("version = 1", "version = 2\nnew = 1", "line 2: this release reads version 1"),
    ("100 Mbit/s", "100", "line 3: rate = '100': give a unit"),
    ("100 Mbit/s", "100 MB", "bits or bytes"),
    ("100 Mbit/s", "100 MBPS", "bits or bytes"),
    ("100 Mbit/s", "1,000 Mbit/s", "without commas"),
    ("100 Mbit/s", "-5 Mbit/s", "positive number"),
    ("100 Mbit/s", "0 Mbit/s", "rate must be from 224 kbit/s to 5.6 Gbit/s"),
    ("100 Mbit/s", "100 Gbit/s", "not 100 Gbit/s"),
    ("rate = 100 Mbit/s", "", r"\[link\] lacks rate"),
    ("rate =", "rates =", "Did you mean rate?"),
    ("rate =", "rate", "line 3: expected `name = value`"),
    ("version = 1", "rate = 1M", "line 3: rate is set twice"),
    ("version = 1", "cell_size = 100", "from 576 to 9000"),
    ("version = 1", "cell_size = 1.400", "whole number"),
    ("version = 1", "rekey = 3 days", "from 1 s to 1 h"),
    ("version = 1", "interface = a;b c", "interface's name"),
    ("version = 1", "private_key = x", "--key"),
    ("version = 1", "isolate = no", r"belongs in \[node NAME\]"),
    ("version = 1", "-----BEGIN PRIVATE KEY-----", "holds a private key"),
    ("[node b]", "[peer]", r"line 8: expected \[link\] or \[node NAME\]"),
    ("[node b]", "[node ../b]", "a node's name"),
    ("[node b]", "[node A]", "the same name"),
    (node("b", 2), "", "one for each peer"),
    (key(2), key(1), "the same public_key"),
    (key(2), key(2)[:-5], "line 9: .* 44 characters"),
    ("192.0.2.2", "192.0.2.1", "the same endpoint"),
    ("192.0.2.2", "192.0.2", "HOST:PORT"),
    ("192.0.2.2", "192.0.2.2:70000", "a port is"),
    ("192.0.2.2", "0.0.0.0", "the other nodes reach"),
    ("192.0.2.2", "2001:db8::1", "mix IPv4 and IPv6"),
    ("192.0.2.2", "10.77.0.1", "among the link's own addresses"),
    ("10.77.0.2", "10.77.0.1", "the same address"),
    ("10.77.0.2", "fd00::2", "IPv4 address"),
    ("10.77.0.2", "127.0.0.2", "ordinary private address"),
    ("address = 10.77.0.2", "", r"line 8: \[node b\] lacks address"),
    ("[node b]", "isolate = maybe\n[node b]", "yes or no"),
    ("[node b]", "gateway_interface = eth1\n[node b]", "needs gateway_interface and gateway_add"),
    ("[node b]", GATEWAY + "10.88.0.1\n[node b]", "subnet's length"),
    ("[node b]", GATEWAY + "10.77.0.9/24\n[node b]", "overlap"),
    ("[node b]", GATEWAY + "10.88.0.1/24\nisolate = no\n[node b]", "always isolated"),
]


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES)
def test_a_mistake_is_named(load, old, new, message):
    with pytest.raises(CcError, match=message):
        load(SAMPLE.replace(old, new))


def test_limits(load, tmp_path):
    assert len(load(SAMPLE + "".join(node(f"n{i}", i) for i in range(3, 33))).nodes) == 32
    with pytest.raises(CcError, match="33 nodes; the limit is 32"):
        load(SAMPLE + "".join(node(f"n{i}", i) for i in range(3, 34)))
    with pytest.raises(CcError, match="over 64 KiB"):
        load_config(Path("/dev/zero"))
    with pytest.raises(CcError, match="Is a directory"):
        load_config(tmp_path)


@given(st.integers(1, 999_999), st.sampled_from([10**3, 10**6, 10**9]))
def test_a_printed_rate_can_be_typed_back(number, scale):
    rate = number * scale / 1000
    assert values.parse_rate(values.format_rate(rate)) == pytest.approx(rate)


@settings(max_examples=500, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.text(max_size=8))
def test_any_edit_gives_a_config_or_a_clear_error(load, monkeypatch, at, cut, inserted):
    def no_such_host(*_):
        raise OSError

    monkeypatch.setattr(values.socket, "getaddrinfo", no_such_host)
    with contextlib.suppress(CcError):
        config = load(SAMPLE[:at] + inserted + SAMPLE[at + cut :])
        assert len(config.nodes) == 2
        assert all(re.fullmatch(r"\w[\w.-]*", each.name, re.ASCII) for each in config.nodes)
