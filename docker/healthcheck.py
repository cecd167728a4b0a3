#!/usr/bin/env python3
"""Succeeds if the server generates a token. VLLM_API_KEY, if set, is sent along.

vLLM's /health and /health_generate read no token back, so they miss a stuck download.
"""

import argparse
import json
import os
import sys
import urllib.request
from http.client import HTTPException
from typing import Any

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(url: str, timeout_s: float, body: dict[str, Any] | None = None) -> Any:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    with _NO_PROXY.open(request, timeout=timeout_s) as response:
        return json.load(response)


def tokens_generated(server: str, timeout_s: float) -> int:
    model = call(f"{server}/v1/models", timeout_s)["data"][0]["id"]
    body = {"model": model, "prompt": [0], "max_tokens": 1, "temperature": 0}
    return call(f"{server}/v1/completions", timeout_s, body)["usage"]["completion_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?", default="http://127.0.0.1:8000", help="%(default)s")
    parser.add_argument("--timeout", type=float, default=50, help="seconds a request (%(default)s)")
    args = parser.parse_args()
    try:
        count = tokens_generated(args.server.rstrip("/"), args.timeout)
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        sys.exit(f"{args.server} generated no token: {type(error).__name__}: {error}")
    if not count:
        sys.exit(f"{args.server} answered, but with no token")


if __name__ == "__main__":
    main()
