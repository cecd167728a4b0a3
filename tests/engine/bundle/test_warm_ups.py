"""A graph that is spared its warm-up never holds work that belongs to a first use."""

import functools
import random
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from vllm_cc.engine.bundle.warm_ups import Graph, Noting, Sparing
from vllm_cc.errors import CcError

SIZES = list(range(12, 0, -1))


class Engine:
    """At first use, some of its sizes make a table, fill one in place, or compile a kernel."""

    def __init__(self, first_use, kernels=10):
        self.pending, self.kernels = dict(first_use), kernels
        self.allocated = self.launched = self.compiled = 0
        self.warmed, self.captured_first_use = [], []

    def allocations(self):
        return self.allocated

    def nodes(self):
        return self.launched

    def compiles(self, run):
        before = self.compiled
        run()
        return self.compiled > before

    def forward(self, size, is_captured):
        work = self.pending.pop(size, None)
        if not is_captured:
            self.warmed.append(size)
        elif work == "wait":
            raise RuntimeError("operation not permitted when stream is capturing")
        elif work:
            self.captured_first_use.append(size)
        self.allocated += 3 + (work == "table")
        self.launched = self.kernels + (work == "fill")
        self.compiled += work == "compile"

    def start(self, kind, file, sizes=SIZES):
        warm_ups = kind(file, self)
        for size in sizes:
            graph, run = Graph(str(size), size > 6), functools.partial(self.forward, size, False)
            warm_ups.warm_up(graph, run, lambda run=run: run)
            warm_ups.capture(graph, functools.partial(self.forward, size, True))
        warm_ups.finish()
        return self


@pytest.fixture
def file(tmp_path):
    return tmp_path / "notes" / "warm_ups.json"


@pytest.mark.parametrize("seed", range(10))
def test_only_the_first_of_a_kind_and_those_with_lasting_work_are_warmed(file, seed):
    draw = random.Random(seed)
    first_use = {size: draw.choice(["table", "compile"]) for size in draw.sample(SIZES, seed)}
    Engine(first_use).start(Noting, file)
    served = Engine(first_use).start(Sparing, file)
    assert served.warmed == [size for size in SIZES if size in {12, 6, *first_use}]
    assert served.captured_first_use == []


def test_a_host_that_captures_other_kernels_warms_every_graph(file):
    Engine({}).start(Noting, file)
    assert Engine({9: "table"}, kernels=11).start(Sparing, file).warmed == SIZES


def test_from_a_graph_that_the_bundle_did_not_see_on_every_graph_is_warmed(file):
    Engine({}).start(Noting, file)
    assert Engine({}).start(Sparing, file, [12, 11, 9, 8, 7]).warmed == [12, 9, 8, 7]
    assert Engine({}).start(Sparing, file, [*SIZES, 12]).warmed == [12, 6, 12]


@pytest.mark.parametrize(("warmed", "served"), [({}, {9: "table"}), ({9: "fill"}, {9: "fill"})])
def test_first_use_that_gets_into_a_graph_ends_the_start(file, warmed, served):
    Engine(warmed).start(Noting, file)
    with pytest.raises(CcError, match=r"has changed\. Set VLLM_CC_ALL_WARM_UPS=1"):
        Engine(served).start(Sparing, file)


def test_a_capture_that_fails_unwarmed_names_the_remedy(file):
    Engine({}).start(Noting, file)
    with pytest.raises(RuntimeError, match="VLLM_CC_ALL_WARM_UPS=1"):
        Engine({9: "wait"}).start(Sparing, file)


def test_in_vllms_own_loop_preparing_inputs_does_not_count_as_first_use(
    file, monkeypatch, vllm_loaded
):
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu import cudagraph_utils as stock

    from vllm_cc.engine.bundle import capturing

    for name in ("graph_capture", "capture_pool", "torch", "get_offloader", "current_stream"):
        monkeypatch.setattr(stock, name, MagicMock())
    monkeypatch.setattr(stock, "is_global_first_rank", lambda: False)
    modes = {CUDAGraphMode.PIECEWISE: [14, 13], CUDAGraphMode.FULL: SIZES}

    def start(kind):
        engine, manager = Engine({9: "table"}), object.__new__(stock.CudaGraphManager)
        unset = "device ubatch_runner pool vllm_config use_breakable_cg _capture_mem_samples"
        vars(manager).update(dict.fromkeys(unset.split()), _max_full_descs_to_capture=None)
        manager.graphs, manager._capture_descs = {}, {}
        for mode, sizes in modes.items():
            batches = [stock.BatchExecutionDescriptor(mode, size, 1) for size in sizes]
            manager._capture_descs[mode] = batches

        def prepare(batch):
            engine.allocated += 2
            return lambda mode: engine.forward(batch.num_tokens, mode != CUDAGraphMode.NONE)

        worker = SimpleNamespace(compile_or_warm_up_model=lambda: manager.capture(prepare))
        capturing.install(worker, kind(file, engine))
        worker.compile_or_warm_up_model()
        assert len(manager.graphs) == len(SIZES)
        return engine

    start(Noting)
    assert start(Sparing).warmed == [14, 13, 12, 9]


@pytest.mark.parametrize(
    "change",
    [{}, {"ranks": 2}, {"capability": 100}, {"cache": None}, {"flashinfer": "2"}, {"keep": "1"}],
)
def test_notes_hold_only_where_they_were_taken(tmp_path, monkeypatch, vllm_loaded, change):
    from vllm_cc.engine.bundle import capturing

    def notes(is_warming, ranks=1, capability=90, cache=1 << 30, flashinfer="1", keep="0"):
        gpu = SimpleNamespace(is_cuda=lambda: True, is_device_capability=capability.__eq__)
        monkeypatch.setattr(capturing, "current_platform", gpu)
        monkeypatch.setattr(capturing, "CudaGauge", lambda folder: Engine({}))
        monkeypatch.setattr(capturing.facts, "version_of", lambda package: flashinfer)
        monkeypatch.setenv("VLLM_CC_ALL_WARM_UPS", keep)
        worker = MagicMock()
        worker.vllm_config.parallel_config.world_size_across_dp = ranks
        worker.vllm_config.cache_config.kv_cache_memory_bytes = cache
        return capturing.notes_for(worker, tmp_path, is_warming)

    noting = notes(True)
    noting.capture(Graph("1", 1), lambda: None)
    noting.finish()
    assert isinstance(notes(False, **change), type(None) if change else Sparing)
