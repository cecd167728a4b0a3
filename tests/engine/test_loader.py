"""cc_pool against vLLM's default loader, on vLLM's own models."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.loader.checkpoint import write_checkpoint
from tests.conftest import has_gpu
from tests.engine import checkpoints
from tests.servers import MODEL, preview_environment
from vllm_cc.harness.arms import Arm

DOWN, INDEX = "model.layers.0.mlp.down_proj.weight", "model.safetensors.index.json"
# Ranks, by case. A GPU's host need not reach the hub, and one GPU holds one rank.
LOADED = {"sharded": 1, "moe": 1, "fp8": 1, "4-bit": 1}
LOADED |= {"large": 1, "expandable": 1} if has_gpu() else {"smol": 1, "smol-tp": 3, "moe-tp": 2}
UNTIDY = ("fp8 without its draft", "leftover", "stale leftover", "stale copy", "no draft's shard")
DAMAGED = {
    "cut index": r"cannot read \S*cut/model.safetensors.index.json",
    "no map": r"unmapped/model.safetensors.index.json has no weight_map",
    "fp8 lacking": r"00001.safetensors lacks model.layers.0.mlp.down_proj.weight",
    "absent shard": r"model-00002-of-00003.safetensors is missing",
    "wrong shape": rf"{DOWN}, from \S*model-00001-of-00001.safetensors",
}


def untidy(tiny, folder):
    def copy(name, shards=1):
        return checkpoints.rewritten(tiny, folder / name, shards=shards)

    def shard(model, number=1, shards=1):
        return model / checkpoints.shard_name(number, shards)

    whole = load_file(tiny / "model.safetensors")
    stale = {DOWN: whole[DOWN] + 1}
    made = {name: copy(f"untidy{n}") for n, name in enumerate(UNTIDY[1:3])}
    for name, number in (("leftover", 1), ("stale leftover", 2)):
        (made[name] / INDEX).unlink()
        # The stale one's name puts it last.
        shard(made[name]).rename(made[name] / ("model.safetensors", "a.safetensors")[number - 1])
        save_file(stale, shard(made[name], number, 3))
    model = made["stale copy"] = copy("doubled")
    checkpoints.promise(model, "model.layers.9.x", "z.safetensors")
    save_file(stale, model / "z.safetensors")
    model = made["no draft's shard"] = copy("draftless")
    shard(model).rename(shard(model, 1, 2))
    (model / INDEX).unlink()

    model = made["fp8 without its draft"] = checkpoints.as_fp8(tiny, folder / "fp8-draftless")
    checkpoints.promise(model, "mtp.layers.0.mlp.down_proj.weight", shard(model).name)
    model = made["fp8 lacking"] = checkpoints.as_fp8(tiny, folder / "fp8-lacking")
    save_file({n: t.clone() for n, t in load_file(shard(model)).items() if n != DOWN}, shard(model))
    made["cut index"], made["no map"] = copy("cut"), copy("unmapped")
    (made["cut index"] / INDEX).write_text('{"weight_map": {"lm_he')
    (made["no map"] / INDEX).write_text("[]")
    model = made["absent shard"] = copy("absent", shards=3)
    (model / INDEX).unlink()
    shard(model, 2, 3).unlink()
    made["wrong shape"] = copy("misshapen")
    save_file(whole | {DOWN: torch.zeros(3, 3)}, shard(made["wrong shape"]))
    return made


def write_cases(tiny, moe, folder):
    pickled = checkpoints.rewritten(tiny, folder / "pickled")
    for file in pickled.glob("model*"):
        file.unlink()
    torch.save(load_file(tiny / "model.safetensors"), pickled / "pytorch_model.bin")

    lacking = checkpoints.rewritten(tiny, folder / "lacking")
    tensors = load_file(shard := lacking / checkpoints.shard_name(1, 1))
    del tensors["model.layers.2.mlp.down_proj.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, shard)

    sharded = checkpoints.rewritten(tiny, folder / "sharded", shards=3)
    checkpoints.promise(sharded, "model.layers.4.left.out", checkpoints.shard_name(1, 3))
    models = {"smol": MODEL, "smol-tp": MODEL, "moe": moe, "moe-tp": moe, "sharded": sharded}
    models["fp8"] = checkpoints.as_fp8(tiny, folder / "fp8")
    models["4-bit"] = checkpoints.as_4_bit(tiny, folder / "4-bit")
    models |= {"pickled": pickled, "lacking": lacking} | untidy(tiny, folder)
    if has_gpu():
        models["large"] = models["expandable"] = write_checkpoint(0.75, folder)
    options = {"contexts": 3, "staging": "40MiB"}
    cases = {
        name: {"model": str(models[name]), "tensor_parallel_size": LOADED.get(name, 1)}
        | {"model_loader_extra_config": options, "max_model_len": 128}
        for name in (*LOADED, "pickled", "lacking", *UNTIDY, *DAMAGED)
    }
    cases["sharded" if has_gpu() else "smol"]["dtype"] = "float32"  # Converted on the way.
    for name in UNTIDY:
        cases[name]["tidy"] = str(models["fp8"] if "fp8" in name else tiny)
    (folder / "cases.json").write_text(json.dumps(cases))


@pytest.fixture(scope="module")
def outcome(seeded_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loads")
    write_cases(seeded_model(), seeded_model("tiny-moe"), folder)
    environ = Arm("gold").environment() if has_gpu() else preview_environment()
    program = [sys.executable, "-m", "tests.engine.load_both", folder]
    subprocess.run(program, env=environ, cwd=Path(__file__).parents[2], check=True)
    return lambda name, rank=0: json.loads((folder / f"{name}.{rank}.json").read_text())


@pytest.mark.parametrize("name", LOADED)
def test_every_parameter_is_identical_and_only_the_ranks_own_bytes_cross(outcome, name):
    for rank in range(LOADED[name]):
        result = outcome(name, rank)
        assert (result.get("error"), result.get("differing"), result["threads"]) == (None, [], [])
        log = "\n".join(result["log"])
        assert "stock loader" not in log and " 0 bytes took the stock route" in log
        carried = int(re.search(r"carried (\d+) bytes", log)[1])
        # A quantized model has a few scales that no checkpoint fills.
        assert 0 <= result["bytes"] - carried < 4096 * (name in ("fp8", "4-bit")) + 1


@pytest.mark.parametrize("name", LOADED)
def test_a_bundle_that_was_warmed_with_dummy_weights_would_fit(outcome, name):
    assert outcome(name)["unlike_dummy"] == [] and outcome(name)["state"] > 100


def test_another_format_goes_to_the_stock_loader_with_the_reason(outcome):
    result = outcome("pickled")
    assert result["differing"] == []
    assert "stock loader: the checkpoint is not in safetensors format" in result["log"][0]


@pytest.mark.parametrize("how", ["meta", "direct"])
def test_a_model_that_is_quantized_as_it_loads_is_left_to_the_stock_loader(vllm_loaded, how):
    from vllm_cc.engine.loader.pool_loader import DeviceError, _require_plain_weights

    model, config = torch.nn.Sequential(torch.nn.Linear(2, 2)), mock.Mock(quantization="fp8")
    _require_plain_weights(model, config)
    model[0].quantizes_on_load = how == "direct"
    with pytest.raises(DeviceError, match="only as they load"):
        _require_plain_weights(model.to("meta" if how == "meta" else "cpu"), config)


def test_a_weight_that_its_shard_lacks_is_an_error(outcome):
    result = outcome("lacking")
    assert "00001.safetensors lacks model.layers.2.mlp.down_proj.weight" in result["error"]
    assert result["threads"] == []


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_folder_gives_the_bits_of_the_tidy_one(outcome, name):
    assert (outcome(name).get("error"), outcome(name).get("differing")) == (None, [])


@pytest.mark.parametrize("name", DAMAGED)
def test_an_error_names_its_file(outcome, name):
    assert re.search(DAMAGED[name], outcome(name)["error"]) and outcome(name)["threads"] == []


def test_a_server_loads_through_the_pool_and_is_rid_of_it_before_profiling(served):
    log = served.output()
    order = ["cc_pool: 100%", "on 1 context(s)", "for its teardown", "KV cache size"]
    assert sorted(order, key=log.index) == order
    assert " 0 bytes took the stock route" in log and "  load format  " in log
