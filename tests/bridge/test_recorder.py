"""What a recording does on the host. test_tape_on_gpu.py has its graphs."""

import gc
import threading
from unittest import mock

import pytest
import torch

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


@pytest.mark.parametrize("owner", [torch.cuda, torch])
def test_this_threads_events_are_recorded_again_outside_the_capture(owner, monkeypatch):
    capture = mock.MagicMock()

    class Event:
        def __init__(self):
            self.was_diverted = []

        def record(self, stream=None):
            self.was_diverted.append(not capture.diverting().__exit__.called)

    monkeypatch.setattr(owner, "Event", Event)
    own, others, record = Event(), Event(), Event.record
    with pytest.raises(Unrecordable), Recorder(capture, mock.Mock()).recording():
        own.record()
        (thread := threading.Thread(target=others.record)).start()
        thread.join()
        raise Unrecordable("it copies from the host")
    assert (own.was_diverted, others.was_diverted) == ([True, False], [True])
    assert Event.record is record
