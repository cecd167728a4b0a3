"""Loads models with the default loader and with ours, on every rank, and compares the bits.

Usage: python -m tests.engine.load_both FOLDER   It reads FOLDER/cases.json, which has vLLM's
arguments by name, and writes FOLDER/NAME.RANK.json.
"""

import copy
import json
import logging
import multiprocessing
import os
import sys
import threading
from pathlib import Path

from vllm import EngineArgs  # isort: skip

import torch
from vllm import _cpu_ops, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_cc.engine.bundle.dummy_weights import state_of
from vllm_cc.engine.bundle.facts import differing
from vllm_cc.engine.cpu_preview import platform
from vllm_cc.engine.loader.pool_loader import PoolLoader

ON_GPU = current_platform.is_cuda()


def load(loader, config, device):
    """Without the steps after loading, which need a GPU's kernels."""
    config.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(config.model_config.dtype), device:
        model = loader.create_model(config, config.model_config)
    for parameter in model.parameters():
        parameter.data.view(-1).view(torch.uint8).fill_(0x55)
    loader.load_weights(model, config.model_config)
    return model


def bytes_of(model):
    return {name: p.data.view(-1).view(torch.uint8) for name, p in model.named_parameters()}


def compare(folder, name, config, rank, tidy):
    if name == "expandable":
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    log = []
    logging.getLogger("vllm.cc").addFilter(lambda record: log.append(record.getMessage()) or True)
    size, meeting = config.parallel_config.world_size, f"file://{folder}/{name}.meeting"
    device = torch.device("cuda", rank) if ON_GPU else torch.device("cpu")
    result = {"log": log}
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(size, rank, meeting, rank, "gloo")
        distributed.ensure_model_parallel_initialized(size, 1)
        stock = copy.copy(config.load_config)
        stock.model_loader_extra_config = {}
        try:
            model = load(PoolLoader(config.load_config), config, device)
            ours, state = bytes_of(model), dict(state_of(model, ""))
            config.model_config.model = tidy or config.model_config.model
            theirs = bytes_of(load(DefaultModelLoader(stock), config, device))
            result["differing"] = [n for n in theirs if not torch.equal(theirs[n], ours[n])]
            result["bytes"] = sum(map(len, theirs.values()))
            dummy = dict(state_of(load(DummyModelLoader(stock), config, device), ""))
            result["unlike_dummy"], result["state"] = differing(dummy, state), len(state)
        except Exception as error:
            logging.exception("Loading %s", name)
            result["error"] = str(error)
    result["threads"] = [t.name for t in threading.enumerate() if t.name.startswith("vllm-cc")]
    (folder / f"{name}.{rank}.json").write_text(json.dumps(result))
    os._exit(0)


def main(folder):
    # The preview can't run these models, but it can hold their weights.
    platform._refuse_what_needs_kernels = lambda config: None
    platform.PreviewPlatform.supported_dtypes = [torch.bfloat16, torch.float32]
    torch.cpu._is_amx_tile_supported = _cpu_ops.cpu_has_amx_fp8 = lambda: True
    processes = multiprocessing.get_context("fork")
    for name, arguments in json.loads((folder / "cases.json").read_text()).items():
        tidy = arguments.pop("tidy", None)  # The folder that the default loader gets instead.
        config = EngineArgs(**arguments).create_engine_config()
        ranks = [
            processes.Process(target=compare, args=(folder, name, config, rank, tidy))
            for rank in range(config.parallel_config.world_size)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
