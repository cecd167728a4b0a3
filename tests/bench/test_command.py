"""The command in this process, with vLLM's load generator, and mostly pretend servers.

tests/test_install.py has runs that start real ones.
"""

import gc
import json
import logging
import os
import shlex
import signal
from pathlib import Path

import pytest

from benchmarks.shapes import write_shape
from tests.bench.pretend_server import pretending
from tests.conftest import has_gpu
from tests.engine.conftest import vllm_loaded  # noqa: F401
from vllm_cc.cli import main
from vllm_cc.errors import CcError
from vllm_cc.harness.tunings import CANDIDATES, TUNINGS

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
]
SECRET = "my-diagnosis"
TOOLS = [{"type": "function", "function": {"name": "look_up"}}]
CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"{SECRET} {number}"},
            {"role": "assistant", "content": "the recorded reply"},
        ],
        "max_tokens": 2 + number,
    }
    for number in range(4)
]
CHAT_LOAD = "--load '--dataset-path chats.jsonl'"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_shape("draft", tmp_path_factory.mktemp("shape"))


@pytest.fixture
def bench(vllm_loaded, tmp_path, monkeypatch, capfd):  # noqa: F811
    """Gives the exit code, all that was printed, and the run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ | {"VLLM_CC_CPU": "1"})
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    monkeypatch.setattr("vllm_cc.bench.fleet.VLLM_MODULE", "pretend_server")
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {ending: signal.getsignal(ending) for ending in endings}

    def run(words, shown=None):
        status, output = main(["bench", *shlex.split(words)]), Path("bench.json")
        printed = "".join(capfd.readouterr())
        text = output.read_text() if output.exists() else '{"runs": {"": null}}'
        for private in (SECRET, "a-reply", "hush-4417", "127.0.0.1"):
            assert private not in text and (private == shown or private not in printed)
        return status, printed, json.loads(text)["runs"][""]

    yield run
    # The command takes its process for its own.
    gc.unfreeze()
    logging.getLogger("asyncio").setLevel(logging.NOTSET)
    for ending, handler in handlers.items():
        signal.signal(ending, handler)


def events():
    file = Path("events.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def test_arms_run_one_after_another_each_with_its_own_settings(bench, model):
    arms = "--arms stock --arm 'ring: stock NCCL_ALGO=Ring --max-num-seqs 7'"
    words = f"{arms} {CHAT_LOAD} --rounds 2 -- vllm serve {model} --api-key hush-4417"
    status, printed, run = bench(words)
    assert status == 0 and len(run["verdicts"]) == 1, printed
    assert [(event, algo, "7" in flags) for event, algo, flags in events()] == [
        (event, algo, bool(algo))
        for algo in (None, "Ring", "Ring", None)
        for event in ("start", "stop")
    ]
    assert run["arms"]["ring"]["options"]["max_num_seqs"] == 7
    assert run["arms"]["ring"]["variables"]["NCCL_ALGO"] == "Ring"


def test_best_stock_tries_stocks_own_flags_and_records_the_fastest(bench, model):
    words = f"--arms stock,best-stock {CHAT_LOAD} --rounds 1 --side-by-side -- {model}"
    status, printed, _ = bench(f"{words} -cc.mode=0")
    assert (status, events()) == (2, []) and "would replace your --compilation-config" in printed
    status, printed, run = bench(words)
    assert status == 0 and list(run["arms"]) == list(CANDIDATES), printed
    started = [set(flags) for event, _, flags in events() if event == "start"]
    assert [sum(flag in flags for flags in started) for flag in TUNINGS.values()] == [3, 1, 1, 0]
    [speeds] = [
        {arm: each["arms"][arm]["tokens_per_s"] for arm in CANDIDATES} for each in run["rounds"]
    ]
    assert speeds[run["best_stock"][0]["arm"]] == max(speeds.values())
    assert f"the best stock is {run['best_stock'][0]['arm']} (" in printed


def test_a_resumed_run_starts_only_the_servers_that_are_left(bench, model, monkeypatch):
    outcomes = iter([None, CcError("GPU 0 is not free"), None, None])

    def wait_until_free(*arguments):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr("vllm_cc.bench.gpus.wait_until_free", wait_until_free)
    words = f"--arms stock,stock {CHAT_LOAD} --rounds 2 --logs logs -- {model}"
    status, printed, first = bench(words)
    assert (status, len(events())) == (2, 4) and "GPU 0 is not free" in printed
    status, _, second = bench(words)
    assert (status, len(events())) == (0, 8) and second["rounds"][0] == first["rounds"][0]


def test_a_server_that_does_not_start_is_tried_once_and_its_key_stays_hidden(bench, model):
    arms = "--arms stock --arm 'eager: stock --enforce-eager --api-key hush-4417'"
    # Its last words quote its address too, which only the terminal gets.
    status, printed, run = bench(f"{arms} {CHAT_LOAD} --rounds 2 --logs l -- {model}", "127.0.0.1")
    assert (status, run["failures"]) == (1, {"eager": "the server did not start"})
    assert printed.count("I will not start") == 1 and run["summary"][0]["rounds"] == 2


def test_a_real_server_takes_chats_at_a_rate(bench, served):
    os.environ["OPENAI_API_KEY"] = served.api_key
    load = "--dataset-path chats.jsonl --request-rate 20 --num-prompts 2 --output-len 2"
    status, printed, run = bench(f"--arms {served.url}/v1 --rounds 1 --load '{load} --ignore-eos'")
    assert status == 0 and "chats at 20/s" in printed and served.api_key not in json.dumps(run)
    measured = run["rounds"][0]["arms"]["server"]
    assert (measured["output_tokens"], measured["failed_requests"]) == (4, 0)
    assert measured["p99_ttft_ms"] >= measured["median_ttft_ms"] > 0
    assert run["arms"]["server"]["options"]["version"].startswith("0.")


def test_every_arm_gets_the_same_requests_and_a_new_salt(bench, model):
    Path("chats.jsonl").write_text("\n".join(json.dumps(c | {"tools": TOOLS}) for c in CHATS))
    with pretending(model, key="hush-4417") as one, pretending(model) as other:
        arms = f"--arm 'stock: {one.url} OPENAI_API_KEY=hush-4417' --arm cc-aware={other.url}"
        status, printed, run = bench(f"{arms} {CHAT_LOAD} --rounds 2 --markdown")

    assert status == 0 and "| chats | stock | " in printed
    assert "unfinished" not in run and Path("bench.png").stat().st_size > 0
    assert json.loads(Path("bench.json").read_text())["headline"].keys() == {
        "vs_stock",
        "baseline_spread",
    }
    for server, key, runs in ((one, "Bearer hush-4417", 4), (other, None, 2)):
        paths, keys, bodies = zip(*server.requests[len(CHATS) :], strict=True)
        assert set(paths) == {"/v1/chat/completions"} and set(keys) == {key}
        sent = [(body["max_completion_tokens"], body["messages"]) for body in bodies]
        expected = [(chat["max_tokens"], chat["messages"][:1]) for chat in CHATS]
        assert sorted(sent, key=str) == sorted(expected * runs, key=str)
        assert all((body["model"], body["tools"]) == ("theirs", TOOLS) for body in bodies)
        assert len({body["cache_salt"] for body in bodies}) == runs


def test_a_sweep_finds_where_each_arm_misses_its_goal(bench, model):
    """One arm always loses a request, so the outcome does not depend on timing."""
    with pretending(model) as sound, pretending(model) as lossy:
        lossy.refuses = lambda body: body["max_completion_tokens"] == 5
        arms = f"--arm sound={sound.url} --arm lossy={lossy.url}"
        status, printed, run = bench(f"{arms} {CHAT_LOAD} --rounds 1 --rates 80,40 --goal ttft:60s")
    assert status == 0
    assert [(each["arm"], each["rate"]) for each in run["highest_rates"]] == [
        ("sound", 80),
        ("lossy", None),
    ]
    assert "sound meets p99 TTFT ≤ 60000 ms up to 80 requests/s, the highest tried" in printed
    assert "up to 1 of 4 requests failed on lossy" in printed and "slower than sound" in printed


def test_an_interrupted_run_resumes_and_a_finished_one_is_kept(bench, model):
    with pretending(model) as server:
        # The warm-up and a round's two runs, then one request of the second round.
        interrupt_at = 3 * len(CHATS) + 1
        counter = iter(range(1, 1000))
        server.on_request = lambda body: (
            next(counter) == interrupt_at and os.kill(os.getpid(), signal.SIGINT)
        )
        words = f"--arms {server.url} {CHAT_LOAD} --rounds 3"
        status, printed, first = bench(words)
        assert (status, len(first["rounds"])) == (130, 1) and "resumes it" in printed

        status, printed, second = bench(f"--timeout 5min {words}")
        assert (status, len(second["rounds"])) == (0, 3) and "unfinished" not in second
        assert second["rounds"][0] == first["rounds"][0] and "left)" in printed
        assert "Round 1 of" not in printed and not Path("bench.previous.json").exists()

        status, _, third = bench(words)
        assert third["rounds"][0] != second["rounds"][0]
        assert json.loads(Path("bench.previous.json").read_text())["runs"][""] == second

        # Other prompts under the same name are another experiment.
        counter = iter(range(1, 1000))
        assert bench(words)[0] == 130
        Path("chats.jsonl").write_text(json.dumps({"prompt": "another"}))
        assert "Resuming" not in bench(words)[1]


def test_an_arm_that_fails_is_named_and_the_others_go_on(bench, model):
    with pretending(model) as sound, pretending(model, refuses=bool) as broken:
        arms = f"--arm a={sound.url} --arm b={broken.url}"
        status, printed, run = bench(f"{arms} {CHAT_LOAD} --case smoke:1 --rounds 1 --logs logs")
    assert status == 1 and "b FAILED: warming up: 2 requests of smoke c=1 failed" in printed
    assert [(row["workload"], row["arm"]) for row in run["summary"] if row["arm"] != "a again"] == [
        ("smoke", "a"),
        ("chats", "a"),
    ]


@pytest.mark.parametrize(
    ("load", "is_chat"),
    [
        ("vllm bench serve --port 1 --save-result --save-detailed", False),
        ("--backend openai-chat --input-len 8 --output-len 2 --goodput ttft:500", True),
        ("--dataset-name sharegpt --dataset-path sharegpt.json", False),
        ("--dataset-name prefix_repetition --prefix-repetition-num-prefixes 1", False),
        ("--dataset-name random-mm --random-mm-bucket-config '{(32,32,1):1}'", True),
        ("--ramp-up-strategy linear --ramp-up-start-rps 50 --ramp-up-end-rps 99", False),
        ("--dataset-path prompts.txt", False),
    ],
)
def test_it_takes_what_vllm_bench_serve_takes(bench, model, load, is_chat):
    load, path = f"{load} --num-prompts 3", "/v1/chat/completions" if is_chat else "/v1/completions"
    turns = [{"from": who, "value": f"{SECRET} is all I have to say"} for who in ("human", "gpt")]
    Path("sharegpt.json").write_text(json.dumps([{"conversations": turns}] * 3))
    Path("prompts.txt").write_text(f"{SECRET}\nanother\n")
    before = set(Path().iterdir())
    with pretending(model) as server:
        words = f"--arms {server.url} --rounds 1 --load {shlex.quote(load)}"
        status, printed, run = bench(words)
    assert status == 0, printed
    assert {each[0] for each in server.requests} == {path}
    assert run["summary"][0]["requests"][0] == 3 and run["summary"][0]["tokens_per_s"][0] > 0
    assert ("goodput_per_s" in run["summary"][0]) == ("--goodput" in load)
    assert {file.name for file in set(Path().iterdir()) - before} == {"bench.json", "bench.png"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--load '--no-such-flag hush-4417'", "--no-such-flag"),
        ("--load '--dataset-path missing.jsonl'", "cannot read missing.jsonl"),
        ("--load '--dataset-name sharegpt --dataset-path chats.jsonl'", "JSONDecodeError"),
        ("--load '--dataset-path chats.jsonl --backend openai'", "use --backend openai-chat"),
        ("--load '--dataset-path chats.jsonl --endpoint /v1/x'", "must end with"),
        ("--load '--dataset-path chats.jsonl --request-rate 0'", "above 0"),
        ("--load '--dataset-path chats.jsonl --goodput speed:1'", "Invalid metric name"),
        ("--load '--dataset-path chats.jsonl --output-len 64'", "longer than --max-model-len"),
        ("--load --num-prompts=99999999", "at most 1,000,000"),
        ("--load '--request-rate 2' --rates 1,2", "leave out --rates"),
        (f"{CHAT_LOAD} --goal ttft:1s", "--goal needs --rates"),
        ("--arm 'b: stock --max-num-seqs many'", "arm b: vllm serve would refuse"),
    ],
)
def test_a_bad_flag_or_dataset_is_refused_before_any_server_starts(bench, model, words, cause):
    status, printed, run = bench(f"{words} -- {model} --max-model-len 64 --api-key hush-4417")
    assert (status, run) == (2, None) and cause in printed and "Traceback" not in printed
    assert events() == []


def test_a_running_server_that_wants_a_key_says_so(bench, model):
    with pretending(model, key="hush-4417") as server:
        status, printed, _ = bench(f"--arms {server.url} {CHAT_LOAD}")
    assert status == 2 and "HTTP 401. Give its key as OPENAI_API_KEY" in printed
