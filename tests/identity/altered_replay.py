"""A replay with the faults and test modes that ALTERATIONS names, by their functions here."""

import ctypes
import functools
import gc
import itertools
import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

from vllm.platforms import current_platform

from benchmarks.identity import replay


def skipped_upload():
    """Once the engine has started, some changed sampling values count as unchanged."""
    from vllm_cc.bridge.uploads import Mirror

    update, calls, run_script = Mirror.update, itertools.count(), replay.replay

    def update_or_skip_wrongly(self, values):
        if self._sent and values.dtype.kind == "f" and next(calls) % 3 == 0:
            self._sent = values.tobytes()
        update(self, values)

    def run_with_fault(*args):
        Mirror.update = update_or_skip_wrongly
        return run_script(*args)

    replay.replay = run_with_fault


def poison():
    """A write that we hold spoils its target, so that whoever reads it too soon goes wrong."""
    from vllm_cc.bridge.packet import WORD, Packet

    assert current_platform.is_cpu()
    add = Packet.add

    def spoil_and_add(self, payload, writes):
        writes = list(writes)
        for target, first, end in writes:
            ctypes.memset(target, 0x7F, (end - first) * WORD)
        add(self, payload, writes)

    Packet.add = spoil_and_add


def early_read():
    """Stands for a new vLLM that reads the requests' lengths through a tensor that it kept."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    add_requests = GPUModelRunner.add_requests

    @functools.wraps(add_requests)
    def add_and_read(runner, step):
        add_requests(runner, step)
        lengths = runner.req_states.total_len._tensor
        assert lengths.max() <= runner.max_model_len, "read a held write"

    GPUModelRunner.add_requests = add_and_read


def stale_rows():
    """A tape goes on using the rows of the batch that it was first played for."""
    from vllm_cc.engine.steady.player import Player

    start = Player.__init__

    def start_and_freeze_rows(self, *args):
        start(self, *args)
        rows, update = self._rows_on_device, self._rows_on_device.update
        rows.update = lambda values: rows._sent or update(values)

    Player.__init__ = start_and_freeze_rows


def stale_offsets():
    """GDN reads a prompt's tokens where they would be with no decodes before them."""
    from vllm_cc.engine.graphs import gdn

    plan = gdn.plan

    def plan_wrongly(shape, rows):
        made = plan(shape, rows)
        made["prompt_tokens"][: made["prompt_starts"][-1]] -= made["decode_starts"][-1]
        return made

    gdn.plan = plan_wrongly


def waiting_attention():
    """Stands for a back end that declares too much: in a mixed graph it waits for the GPU."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    forward = FlashAttentionImpl.forward

    def wait_and_forward(impl, layer, query, key, value, cache, metadata, *args, **named):
        if metadata is not None and metadata.max_query_len > 4:
            metadata.seq_lens.max().item()
        return forward(impl, layer, query, key, value, cache, metadata, *args, **named)

    FlashAttentionImpl.forward = wait_and_forward


def host_planned():
    """Stands for FlashInfer, which gets wide graphs in pieces."""
    from vllm_cc.engine.graphs import choice
    from vllm_cc.engine.graphs.attention import Attention

    choice.survey = lambda runner: Attention("it plans a mixed step on the host")


def proof_without_graphs():
    """The preview has no graphs, so the proof's third run takes the ordinary path too."""
    from vllm_cc.engine.graphs.proof import disprove

    run_script = replay.replay

    def prove(worker):
        runner = worker.model_runner
        graphs = SimpleNamespace(own_sizes=[8], padding_to=lambda tokens: nullcontext())
        assert disprove(runner, graphs, is_wide=True) is None
        graphs.padding_to = lambda tokens: stale(runner.model) if tokens < 99 else nullcontext()
        assert "a replay differs from the ordinary path" in disprove(runner, graphs, is_wide=True)

    @contextmanager
    def stale(model):
        def keep_positions(module, args, named):
            return args, named | {"positions": named["positions"] * 0}

        with model.register_forward_pre_hook(keep_positions, with_kwargs=True):
            yield

    def prove_and_run(engine, *args):
        engine.collective_rpc(prove)
        return run_script(engine, *args)

    replay.replay = prove_and_run


def no_tape_outlives_the_stop():
    """A tape holds vLLM's graphs, and NCCL cannot close while they live."""
    from vllm_cc.engine.steady.replay import RecordedStep

    main, run_script, engines = replay.main, replay.replay, []

    def tapes():
        gc.collect()
        return sum(type(each) is RecordedStep for each in gc.get_objects())

    def run_and_stop():
        main()
        gc.unfreeze()
        assert tapes() > 0
        engines[0].collective_rpc(lambda worker: worker.model_runner.shutdown())
        assert tapes() == 0

    replay.replay = lambda engine, *args: engines.append(engine) or run_script(engine, *args)
    replay.main = run_and_stop


def simulated_graphs():
    from tests.identity.simulated_capture import use_for_whole_steps

    use_for_whole_steps()


if __name__ == "__main__":
    if current_platform.is_cpu():
        import vllm_cc.engine.cpu_preview.worker  # noqa: F401  It must precede the model runner.
    for name in os.environ["ALTERATIONS"].split():
        globals()[name]()
    replay.main()
