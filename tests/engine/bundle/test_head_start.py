"""The early interpreter, with a small module in vLLM's place and a real `multiprocessing`."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from vllm_cc.engine.bundle.head_start import SWITCH_VARIABLE, is_wanted

ENGINE = """
import os, pathlib, resource
pathlib.Path("importing").touch()
{on_import}
def run(pipe):
    pipe.send(dict(pid=os.getpid(), seen=seen, late=os.getenv("LATE"), gone=os.getenv("GONE"),
                   files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
                   few_open=len(os.listdir("/proc/self/fd")) < 20))
    raise SystemExit(7)
"""
SERVER = """
import json, multiprocessing, os, resource, sys, time
from vllm_cc.engine.bundle.head_start import HeadStart
if __name__ == "__main__":
    early = HeadStart("engine")._pid
    while not os.path.exists("importing"):
        time.sleep(0.01)
    time.sleep(0.2)
    exec(sys.argv[1])
    os.environ.update(LATE="late", TRITON_CACHE_DIR="the bundle's")
    del os.environ["GONE"]
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    import engine
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=engine.run, args=[theirs])).start()
    said = ours.recv()
    process.join()
    print(json.dumps(said | dict(is_early=said.pop("pid") == early, status=process.exitcode)))
"""


def serve(folder, on_import, meanwhile=""):
    (folder / "engine.py").write_text(ENGINE.format(on_import=on_import))
    (folder / "server.py").write_text(SERVER)
    environ = os.environ | {"GONE": "1", "TRITON_CACHE_DIR": "the user's", "VLLM_CC_CPU": "0"}
    command = [sys.executable, "server.py", meanwhile]
    return subprocess.run(command, cwd=folder, env=environ, capture_output=True, timeout=60)


@pytest.mark.parametrize(
    ("on_import", "meanwhile", "seen", "is_early", "again"),
    [
        ("seen = bool(os.get_exec_path())", "", True, True, None),
        ("seen = os.getenv('TRITON_CACHE_DIR')", "", "the bundle's", True, None),
        ("seen = os.getenv('LATE')", "", "late", True, "LATE changed"),
        ("seen = 'GONE' in os.environ", "", False, True, "GONE changed"),
        ("seen = os.environ['LATE']", "", "late", True, "it could not import"),
        ("seen = 1", "os.environ['LD_PRELOAD'] = 'libm.so.6'", 1, True, "LD_PRELOAD"),
        ("seen = 1", "os.kill(early, 9); time.sleep(0.2)", 1, False, None),
        ("seen = 1", "many = [open(os.devnull) for _ in range(300)]", 1, False, None),
    ],
)
def test_the_engine_is_as_if_spawned(tmp_path, on_import, meanwhile, seen, is_early, again):
    done = serve(tmp_path, on_import, meanwhile)
    always = {"late": "late", "gone": None, "files": 777, "few_open": True, "status": 7}
    assert json.loads(done.stdout) == {"seen": seen, "is_early": is_early, **always}
    said = done.stderr.decode()
    assert f"imports vLLM again, since {again}" in said if again else said == ""


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), 9)"])
def test_it_ends_with_a_server_that_never_needs_it(tmp_path, ending):
    done = serve(tmp_path, "seen = 1", f"print(early, flush=True); {ending}")
    # It held the pipes, so it has at least begun to end.
    pid = int(done.stdout)
    assert done.stderr == b"" and not (psutil.pid_exists(pid) and psutil.Process(pid).num_fds())


@pytest.mark.parametrize(
    ("words", "environ", "wanted"),
    [
        ("vllm serve m --cc-cache b", {}, True),
        ("vllm serve m --cc_cache=b", {}, True),
        ("vllm serve m", {"VLLM_CC_CACHE": "b"}, True),
        ("vllm serve m --cc-cache b", {SWITCH_VARIABLE: "0"}, False),
        ("vllm serve m --cc-aware", {"VLLM_CC_CACHE": ""}, False),
        ("vllm-cc plan -- serve m --cc-cache b", {}, False),
    ],
)
def test_only_a_server_with_a_bundle_wants_it(words, environ, wanted):
    assert is_wanted(words.split(), environ) is wanted
