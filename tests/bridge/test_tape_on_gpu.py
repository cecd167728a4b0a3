"""The recorder on real CUDA graphs."""

import pytest
import torch

from vllm_cc.bridge.port import open_port
from vllm_cc.bridge.routes import Sender
from vllm_cc.bridge.tape.capture import Unrecordable
from vllm_cc.bridge.tape.constants import Constants
from vllm_cc.bridge.tape.recorder import Recorder
from vllm_cc.bridge.uploads import Uploader

pytestmark = pytest.mark.gpu


@pytest.fixture
def new_recorder():
    from vllm_cc.bridge.tape.cuda_capture import CudaCapture

    port = open_port(torch.device("cuda"))
    capture, constants = CudaCapture(port, 64 << 20), Constants(Uploader(Sender(port), True, True))
    with torch.inference_mode():
        yield lambda: Recorder(capture, constants)


def play(recorder):
    for piece in recorder.tape.pieces:
        piece()


def test_nothing_runs_until_the_tape_is_played_and_then_it_reads_fresh_values(new_recorder):
    state, spare = torch.ones(4, 4, device="cuda"), torch.zeros(4, 4, device="cuda")
    expected, recorder = state.clone(), new_recorder()
    state @ state
    with recorder.recording():
        added = torch.arange(4.0).pin_memory().to(device="cuda", non_blocking=True)
        product = state @ state + added
        halved = recorder.call_at_replay(torch.div, torch.empty_like(product), product, 8)
        state.copy_(halved)
        spare[0].copy_(torch.full((4,), 7.0), non_blocking=True)
    assert torch.equal(state, expected) and len(recorder.tape.pieces) == 3
    for _ in range(3):
        play(recorder)
        expected = (expected @ expected + torch.arange(4.0).cuda()) / 8
        assert torch.equal(state, expected)
    assert spare[0].tolist() == [7] * 4 and len(recorder.tape.uploads) == 2


def test_a_tape_keeps_what_it_found_and_not_what_it_made(new_recorder):
    from vllm_cc.bridge.packet import scatter

    found, recorder = torch.zeros(64, dtype=torch.uint8, device="cuda"), new_recorder()
    with recorder.recording():
        scatter(found, 1)  # A Triton kernel, which asks only for the tensor's address.
        torch.ones(1 << 20, device="cuda").sum()
    assert list(recorder.tape.kept) == [found.data_ptr()]


@pytest.mark.parametrize("fault", ["wait", "download", "random"])
def test_a_failed_recording_leaves_the_gpu_usable(new_recorder, fault):
    values, host = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory()
    with pytest.raises(Unrecordable if fault == "download" else RuntimeError):  # noqa: SIM117
        with new_recorder().recording():
            values.add_(1)
            {
                "wait": values.sum().item,
                "download": lambda: host.copy_(values, non_blocking=True),
                "random": values.uniform_,
            }[fault]()
    assert values.tolist() == [1] * 4 and torch.rand(4, device="cuda").sum() > 0
    with (recorder := new_recorder()).recording():
        values.add_(2)
    play(recorder)
    assert values.tolist() == [3] * 4


def test_an_event_from_a_recording_can_be_waited_for(new_recorder):
    event, values = torch.cuda.Event(blocking=True), torch.ones(4, device="cuda")
    with new_recorder().recording():
        values.add_(1)
        event.record()
    event.synchronize()
    assert event.query() and values.tolist() == [1] * 4
