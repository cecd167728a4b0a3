"""Flags as people type them, and the errors for those that can't work."""

import argparse
import socket
import subprocess
import sys

import pytest

from benchmarks.pacer.process import make_certificate
from vllm_cc.cli import main
from vllm_cc.commands import pace

REQUIRED = ["--upstream", "127.0.0.1:1", "--listen", "127.0.0.1:0"]


def parse(*words):
    parser = argparse.ArgumentParser()
    pace.add_arguments(parser)
    return parser.parse_args([*REQUIRED, *words])


@pytest.mark.parametrize(
    "flag, text, value",
    [
        ("tick", "25", 0.025),
        ("tick", "25ms", 0.025),
        ("tick", ".05s", 0.05),
        ("first-step", "2", 2),
        ("upstream-timeout", "10 min", 600),
        ("status-wait", "0", 0),
        ("frame-size", "1400B", 1400),
        ("frame-size", "2k", 2048),
        ("max-request-size", "32MB", 32_000_000),
        ("max-request-size", "1.5MiB", 3 << 19),
        ("listen", "8443", ("127.0.0.1", 8443)),
        ("listen", ":8443", ("", 8443)),
        ("listen", "[::1]:8443", ("::1", 8443)),
        ("listen", "https://localhost:8443/", ("localhost", 8443)),
    ],
)
def test_values(flag, text, value):
    assert getattr(parse(f"--{flag}", text), flag.replace("-", "_")) == value


@pytest.mark.parametrize(
    "text, meaning, is_local",
    [
        ("8000", "http://127.0.0.1:8000", True),
        ("localhost:8000", "http://localhost:8000", True),
        ("http://[::1]:8000/v1/", "http://[::1]:8000", True),
        ("HTTPS://gateway/team/v1", "https://gateway/team", False),
        ("unix:/run/v.sock", "unix:/run/v.sock", True),
        ("unix:///run/v.sock", "unix:/run/v.sock", True),
        ("http+unix://%2Frun%2Fv.sock", "unix:/run/v.sock", True),
        ("./v.sock", "unix:./v.sock", True),
    ],
)
def test_upstreams(text, meaning, is_local):
    address = parse("--upstream", text).upstream
    assert (str(address), address.is_local) == (meaning, is_local)


@pytest.mark.parametrize(
    "flag, text, cause",
    [
        ("--tick", "fast", "not a duration"),
        ("--tick", "nan", "not a duration"),
        ("--tick", "0", "not between 1ms and 1s"),
        ("--frame-size", "100", "not between 256B and 16KiB"),
        ("--frame-size", "1 parsec", "not a size"),
        ("--max-connections", "many", "not a whole number"),
        ("--max-connections", "0", "not between 1 and"),
        ("--listen", "localhost", "not HOST:PORT"),
        ("--listen", "localhost:99999", "not HOST:PORT"),
        ("--upstream", "", "not a server's address"),
        ("--upstream", "ftp://host", "not a server's address"),
        ("--upstream", "http://host:port", "not a server's address"),
        ("--upstream", "http://host/?a=b", "not a server's address"),
        ("--upstream", "http://user:key@host", "no credentials"),
        ("--upstream", "unix:", "path is missing"),
        ("--allow", "/v1/*", "not a route"),
        ("--allow", "/v1/../metrics", "not a route"),
    ],
)
def test_bad_values_name_the_flag_and_the_cause(capsys, flag, text, cause):
    with pytest.raises(SystemExit):
        parse(flag, text)
    message = capsys.readouterr().err.splitlines()[-1]
    assert flag in message and cause in message


def test_what_cannot_start_says_why(capsys, certificate, tmp_path):
    good, key = certificate
    _, other_key = make_certificate(tmp_path)
    locked = tmp_path / "locked.key"
    encrypt = ["openssl", "pkey", "-aes128", "-passout", "pass:word", "-in", key, "-out", locked]
    subprocess.run(encrypt, check=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            (["--tls-cert", good], "go together"),
            (["--tls-cert", good, "--tls-key", tmp_path / "absent"], "absent: No such file"),
            (["--tls-cert", good, "--tls-key", other_key], "KEY_VALUES_MISMATCH"),
            (["--tls-cert", key, "--tls-key", good], "not a PEM certificate"),
            (["--tls-cert", good, "--tls-key", locked], "needs a passphrase"),
            (["--listen", taken.getsockname()[1]], "already in use"),
        ]:
            assert main(["pace", *REQUIRED, *map(str, flags)]) == 2
            assert cause in capsys.readouterr().err


def test_too_few_open_files_for_the_cap_is_refused():
    limited = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", sys.executable, "-m", "vllm_cc"]
    result = subprocess.run([*limited, "pace", *REQUIRED], capture_output=True, text=True)
    assert result.returncode == 2 and "the limit is 200" in result.stderr


def test_the_pacer_imports_nothing_of_the_engine():
    code = "import sys, vllm_cc.commands.pace; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = [f"vllm_cc.{name}" for name in ("host", "policy", "bridge", "engine")]
    assert not {"torch", "vllm", *ours} & set(modules)
