"""What a recording does on the host. test_tape_on_gpu.py has its graphs."""

import gc
from unittest import mock

import pytest

from vllm_cc.bridge.tape.capture import Unrecordable
from vllm_cc.bridge.tape.recorder import Recorder


@pytest.mark.parametrize("was_enabled", [True, False])
def test_no_garbage_is_collected_during_a_capture_even_one_that_fails(was_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if was_enabled else gc.disable)()
    capture, seen = mock.MagicMock(), []
    capture.begin = capture.end = lambda: seen.append(gc.isenabled())
    with pytest.raises(Unrecordable), Recorder(capture, mock.Mock()).recording():
        raise Unrecordable("it waits")
    assert seen == [False, False] and gc.isenabled() == was_enabled
