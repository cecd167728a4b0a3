import pytest

from tests.valve.link.support import RATE, open_testbed


@pytest.fixture
def testbed():
    with open_testbed() as made:
        yield made


@pytest.fixture(scope="module")
def shared_pair():
    """A testbed and two connected nodes, for tests that leave them as they were."""
    with open_testbed() as made:
        machines = made.machine(), made.machine()
        made.join(*machines, rate=RATE)
        yield made, *machines
