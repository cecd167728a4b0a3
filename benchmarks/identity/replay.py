"""Runs a scripted workload on one engine, in this process, and writes down what it answered."""

import hashlib
import json
import os
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from vllm import EngineArgs, LLMEngine, PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.plugins import load_general_plugins
from vllm.sampling_params import StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.identity.script import SCENARIOS, Request, Scenario, write_script
from benchmarks.shapes import ADAPTER, IMAGE_PLACEHOLDER
from vllm_cc.bridge.emulator.ledger import read_ledger
from vllm_cc.engine.metrics import REPORT_METHOD

# A tiny model's GPU is always idle by the time the host writes, which would hide every race.
_LAG_CYCLES = 6_000_000
_RUN = 5


def replay(engine: Any, script: list[Request], scenario: Scenario) -> dict[str, Any]:
    answers: dict[str, Any] = {}
    step, last_arrival = 0, script[-1].arrives
    # In runs, so that some waves leave an engine idle.
    own = engine.vllm_config.parallel_config.data_parallel_rank
    script = [each for n, each in enumerate(script) if n // _RUN % scenario.engines == own]
    while step <= last_arrival or engine.has_unfinished_requests():
        for request in script:
            if request.arrives == step:
                engine.add_request(
                    request.name,
                    _prompt(request),
                    _options(request, scenario),
                    lora_request=_adapter(request.adapter, engine.model_config.model),
                    priority=request.priority,
                )
                _wait_for_grammars(engine)
            elif request.aborts == step:
                engine.abort_request([request.name])
        if engine.has_unfinished_requests():
            if torch.cuda.is_initialized() and step % 3:
                torch.cuda._sleep(_LAG_CYCLES)
            answers |= {output.request_id: output for output in engine.step()}
        step += 1
    aborted = {request.name for request in script if request.aborts is not None}
    return {
        request.name: _answer(answers.get(request.name)) | {"aborted": request.name in aborted}
        for request in script
    }


def _wait_for_grammars(engine: Any) -> None:
    """They compile on another thread, and the step at which a request starts must not vary."""
    for request in engine.engine_core.engine_core.scheduler.requests.values():
        grammar = request.structured_output_request
        while grammar is not None and not grammar.is_grammar_ready:
            time.sleep(0.001)


def _prompt(request: Request) -> dict[str, Any]:
    if not request.image:
        return {"prompt_token_ids": request.prompt}
    rng = np.random.default_rng(request.image)
    pixels = rng.integers(256, size=(56, 28 * (2 + request.image % 3), 3), dtype=np.uint8)
    return {
        "prompt_token_ids": [*request.prompt[:100], *IMAGE_PLACEHOLDER, *request.prompt[:3]],
        "multi_modal_data": {"image": Image.fromarray(pixels)},
    }


def _adapter(number: int, model: str) -> Any:
    return LoRARequest(str(number), number, f"{model}/{ADAPTER}{number}") if number else None


def _options(request: Request, scenario: Scenario) -> Any:
    if scenario.pooling:
        return PoolingParams(task="embed")
    options = dict(request.options)
    if grammar := options.pop("structured_outputs", None):
        options["structured_outputs"] = StructuredOutputsParams(**grammar)
    return SamplingParams(**options)


def _answer(output: Any) -> dict[str, Any]:
    if output is None:
        return {"tokens": [], "logprobs": []}
    if not isinstance(output.outputs, list):
        data = output.outputs.data.float().numpy().tobytes()
        return {"tokens": [hashlib.sha256(data).hexdigest()], "logprobs": []}

    def plain(logprobs: Any) -> list[dict[int, float]]:
        return [{t: entry.logprob for t, entry in (at or {}).items()} for at in logprobs or []]

    reply = output.outputs[0]
    return {
        "tokens": list(reply.token_ids),
        "logprobs": plain(reply.logprobs),
        "prompt_logprobs": plain(output.prompt_logprobs),
    }


def _counts(engine: Any, ledger: Path | None) -> Counter[str]:
    counts: Counter[str] = Counter()
    for metric in engine.get_metrics():
        counts[metric.name] += getattr(metric, "value", getattr(metric, "count", 0))
    if report := _plan_report(engine):
        counts.update({f"own_{way}s": report[way]["count"] for way in ("upload", "download")})
        counts["own_steps"] = report["steps"]
        counts.update({name: report[name] for name in ("replayed_steps", "whole_mixed_steps")})
    if ledger is not None:
        read = read_ledger(ledger)
        counts.update(uploads=read.uploads.count, downloads=read.downloads.count)
        counts.update(graph_launches=read.graph_launches, kernel_launches=read.kernel_launches)
        counts["engine_thread_downloads"] = sum(
            thread.downloads.count for thread in read.threads if thread.tid == os.getpid()
        )
    return counts


def _watch_graphs(worker: Any, counts: Counter[str]) -> None:
    """Counts the steps that take a graph larger than any of vLLM's own, or idle in one of ours."""
    runner = worker.model_runner
    prepare, largest = runner.prepare_inputs, runner.compilation_config.max_cudagraph_capture_size

    def watched(step: Any, batch: Any, graph: Any, *rest: Any) -> Any:
        counts["wide_steps"] += graph.cg_mode.name != "NONE" and graph.num_tokens > largest
        return prepare(step, batch, graph, *rest)

    def watched_idle(batch: Any, *rest: Any) -> Any:
        prepared = prepare_idle(batch, *rest)
        counts["idle_mixed_steps"] += batch.max_query_len is not None
        return prepared

    prepare_idle = runner.prepare_dummy_attn
    runner.prepare_inputs, runner.prepare_dummy_attn = watched, watched_idle


def _allow_invariant_gdn() -> None:
    """GDN rounds by how a prompt is cut into steps. Here both sides take the same steps."""
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

    GDNAttentionBackend.supports_batch_invariance = classmethod(lambda backend: True)


def _plan_report(engine: Any) -> dict[str, Any] | None:
    return engine.collective_rpc(lambda worker: getattr(worker, REPORT_METHOD, lambda: None)())[0]


def _overlook_other_processes() -> None:
    """vLLM sizes its cache by the GPU's free memory, which the other replays keep changing."""
    real = torch.accelerator.get_memory_info

    def as_if_alone(device: torch.device | None = None) -> tuple[int, int]:
        total = real(device)[1]
        return total - torch.accelerator.memory_reserved(device), total

    torch.accelerator.get_memory_info = as_if_alone


def main() -> None:
    parser = FlexibleArgumentParser(description=__doc__)
    parser.add_argument("--scenario", choices=SCENARIOS, required=True)
    parser.add_argument("--requests", type=int, required=True)
    parser.add_argument("--longest-reply", type=int, required=True)
    parser.add_argument("--answers", type=Path, required=True)
    parser.add_argument("--ledger", type=Path)
    load_general_plugins()
    args = EngineArgs.add_cli_args(parser).parse_args()
    scenario = SCENARIOS[args.scenario]
    if scenario.default_cache:
        _overlook_other_processes()
    if "hybrid" in scenario.shape:
        _allow_invariant_gdn()
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))

    before, watched = _counts(engine, args.ledger), Counter[str]()
    if scenario.default_graph_sizes:
        engine.collective_rpc(lambda worker: _watch_graphs(worker, watched))
    answers = replay(engine, write_script(scenario, args.requests, args.longest_reply), scenario)
    counts = _counts(engine, args.ledger)
    counts.subtract(before)
    counts.update(watched)
    config = engine.vllm_config
    found = {
        "answers": answers,
        "counts": counts,
        "plan": _plan_report(engine),
        "async_scheduling": config.scheduler_config.async_scheduling,
        "cudagraph_mode": config.compilation_config.cudagraph_mode.name,
        "kv_blocks": config.cache_config.num_gpu_blocks,
        "scenario": asdict(scenario),
    }
    args.answers.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
