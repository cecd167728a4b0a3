"""Serves with several workers, then kills one. A program, since Ray must run in a namespace.

Usage: python -m tests.engine.cluster FOLDER MODEL FLAG...   It writes FOLDER/seen.json.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.servers import START_TIMEOUT_S, launch, preview_environment
from vllm_cc.harness.children import Child

PROMPTS = [[5, 6, 7], list(range(100, 140)), [1999, 3, 3, 3, 42]]
NEW_TOKENS = 8
RAY_ADDRESS = "127.0.0.1:6379"
WORKER_TITLE = "^(VLLM::Worker|ray::RayWorkerProc)"
# Ray can reach nothing but loopback, and all its processes end with the one that we start.
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += ["--map-root-user"] * (os.geteuid() != 0)


@contextmanager
def ray_node(folder, name, *flags, **environ):
    """Yields the variables that lead to it."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    routes = subprocess.run(["ip", "-o", "address"], capture_output=True, text=True).stdout
    if {line.split()[1] for line in routes.splitlines()} != {"lo"}:
        raise SystemExit("Ray may only run in a network namespace that has loopback alone")
    # Without this file, Ray's head asks cloud metadata services where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    shared = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": RAY_ADDRESS}
    shared["RAY_memory_monitor_refresh_ms"] = "0"
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    # This cluster's own token, which Ray keeps in that HOME.
    make_token = [*ray, "get-auth-token", "--generate"]
    subprocess.run(make_token, env=os.environ | shared, capture_output=True, check=True)
    command = [*ray, "start", "--block", *flags]
    command += ["--disable-usage-stats", "--num-cpus=2", f"--object-store-memory={100 << 20}"]
    node = Child(command, preview_environment(**shared | environ), folder / f"{name}.log")
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while "Ray runtime started" not in node.output():
            if node.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"Ray did not start:\n{node.output()}")
            time.sleep(0.2)
        yield shared
    finally:
        node.stop(patience_s=0)


@contextmanager
def ray_head(folder, gpus, **environ):
    if os.getpid() != 1:
        raise SystemExit(f"run this under: {' '.join(ISOLATED)}")
    socket.sethostname("localhost")
    # Short, since the paths of Ray's sockets begin with it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as temp:
        flags = ["--head", "--include-dashboard=false", f"--temp-dir={temp}", f"--num-gpus={gpus}"]
        with ray_node(folder, "head", *flags, PYTHONUNBUFFERED="1", **environ) as shared:
            yield shared


def complete(server):
    body = {"prompt": PROMPTS, "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    request = urllib.request.Request(
        server.url + "/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return [choice["token_ids"] for choice in json.load(reply)["choices"]]


def kill_last_worker():
    ours = psutil.Process().children(recursive=True)
    workers = [process for process in ours if re.search(WORKER_TITLE, " ".join(_title(process)))]
    max(workers, key=_title).kill()


def _title(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def attest_when_asked(server, folder):
    """Makes a stand-in that watches for this file ready, once the server has begun to wait."""
    while server.process.poll() is None and "Waiting up to" not in server.output():
        time.sleep(0.2)
    (folder / "ready").touch()


def main(folder, model, *flags):
    with ExitStack() as stack:
        environ = stack.enter_context(ray_head(folder, gpus=2)) if "ray" in flags else {}
        server = launch(folder, *flags, model=model, **environ)
        stack.callback(server.stop)
        if "--cc-ready-timeout" in flags:
            attest_when_asked(server, folder)
        server.wait_until_healthy(time.monotonic() + START_TIMEOUT_S)
        seen = {"tokens": complete(server)}
        seen["metrics"] = [s[:3] for s in server.metrics() if s.name.startswith("vllm_cc:")]
        kill_last_worker()
        seen["exit_code"] = server.process.wait(180)
        (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
