"""Stands in for `vllm serve`: every running request gets a token at each tick of a clock."""

import asyncio
import json
import sys
import threading
from collections import Counter
from contextlib import contextmanager

from aiohttp import web


class Engine:
    def __init__(self, step_s, is_ours=False):
        self.step_s, self.is_ours, self.short_by = step_s, is_ours, 0
        self.counts, self.bodies, self.running_at_arrival = Counter(), [], []

    async def serve(self, port):
        app = web.Application()
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_get("/{any}", self.metrics)
        self.runner = web.AppRunner(app, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", port, reuse_port=True, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def metrics(self, request):
        lines = [
            f"vllm:time_to_first_token_seconds_count {self.counts['started']}",
            f"vllm:request_success_total {self.counts['ended']}",
            f"vllm:iteration_tokens_total_count {self.counts['steps']}",
            *['vllm_cc:info{switches="default"} 1'] * self.is_ours,
        ]
        return web.Response(text="\n".join(lines) + "\n")

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.running_at_arrival.append(self.counts["running"])
        prompts, tokens = len(body["prompt"]), body["max_tokens"] - self.short_by
        response = web.StreamResponse()
        await response.prepare(request)
        self.counts.update(started=prompts, running=prompts)
        try:
            for left in reversed(range(tokens)):
                await asyncio.sleep(self.step_s)
                self.counts["steps"] += 1
                for index in range(prompts):
                    choice = {"index": index, "token_ids": [7], "finish_reason": not left}
                    await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            self.counts["ended"] += prompts
        finally:
            self.counts["running"] -= prompts
        await response.write(b"data: [DONE]\n\n")
        return response


@contextmanager
def pretending(step_s=0.001):
    engine, loop = Engine(step_s), asyncio.new_event_loop()
    loop.run_until_complete(engine.serve(0))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield engine
    finally:
        asyncio.run_coroutine_threadsafe(engine.runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


if __name__ == "__main__":
    words = " ".join(sys.argv)
    if "sinks-moe" in words or "FULL" in words:
        sys.exit("ValueError: I will not start")
    print("GPU KV cache size: 1,728 tokens\nGraph capturing finished in 2 secs, took 0.18 GiB")
    sys.stdout.flush()
    is_fast = "--cc-aware" in sys.argv or "max_prefill" in words
    loop = asyncio.new_event_loop()
    engine = Engine(0.002 if is_fast else 0.02, "--cc-aware" in sys.argv)
    loop.run_until_complete(engine.serve(int(sys.argv[sys.argv.index("--port") + 1])))
    loop.run_forever()
