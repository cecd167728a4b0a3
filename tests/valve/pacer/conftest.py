import contextlib

import pytest

from benchmarks.pacer.process import PacerProcess, make_certificate
from tests.valve.pacer.scripted_upstream import reset, scripted_upstream

# A short ladder keeps the tests quick, and a long wait keeps statuses on a loaded machine.
QUICK = ("--tick", "5ms", "--first-step", "20ms", "--status-wait", "1h")


@pytest.fixture(scope="session")
def shared_upstream():
    with scripted_upstream() as server:
        yield server


@pytest.fixture
def upstream(shared_upstream):
    reset(shared_upstream)
    return shared_upstream


@pytest.fixture(scope="session")
def shared_pacer(shared_upstream):
    with PacerProcess(shared_upstream.url, *QUICK) as pacer:
        yield pacer


@pytest.fixture
def pacer(shared_pacer, upstream):
    return shared_pacer


@pytest.fixture
def start_pacer(upstream):
    """Starts a pacer with flags of the test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, url=upstream.url: stack.enter_context(
            PacerProcess(url, *QUICK, *flags)
        )


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def tls_flags(certificate):
    return ("--tls-cert", certificate[0], "--tls-key", certificate[1])
