"""A client of a server that offloads its KV cache."""

import http.client
import itertools
import json
import random
import time

import openai

from vllm_cc.harness.server import total

PREFIX = 128
SEEDS = itertools.count()


class Offloading:
    def __init__(self, server, orders):
        self.server, self.orders = server, orders
        self.client = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)

    def ask(self, prompt, salt=None):
        """The reply's tokens and logprobs."""
        options = {"max_tokens": 3, "temperature": 0, "logprobs": 1, "model": self.server.model}
        body = {"cache_salt": salt, "ignore_eos": True, "return_token_ids": True}
        [reply] = self.client.completions.create(prompt=prompt, extra_body=body, **options).choices
        return reply.token_ids, reply.logprobs.token_logprobs

    def evict(self):
        for _ in range(2):
            self.client.completions.create(
                model=self.server.model, prompt=new_prompt(155), max_tokens=1
            )

    def stored_and_evicted(self):
        """A prompt, and its reply on a hit in the GPU's cache."""
        prompt = new_prompt()
        self.ask(prompt)
        on_a_hit = self.ask(prompt)
        self.evict()
        return prompt, on_a_hit

    def counts(self):
        samples = self.server.metrics()
        names = ("stored_bytes", "restored_bytes", "skipped_bytes", "failed_transfers")
        return {name.split("_")[0]: total(samples, f"vllm_cc:kv_{name}_total") for name in names}

    def changes_since(self, before):
        return {name: n - before[name] for name, n in self.counts().items() if n != before[name]}

    def start_a_held_restore(self, prompt):
        self.orders.write_text("hold restore")
        (held := self.orders.with_suffix(".held")).unlink(missing_ok=True)
        connection = http.client.HTTPConnection(self.server.url.removeprefix("http://"))
        body = json.dumps({"prompt": prompt, "stream": True})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        wait_for(held.exists)
        return connection

    def holds_no_block(self):
        samples = self.server.metrics()
        gauges = ("vllm:kv_cache_usage_perc", "vllm:kv_offload_cpu_cache_usage_perc")
        assert set(gauges) <= {sample.name for sample in samples}
        return not any(total(samples, gauge) for gauge in gauges)


def new_prompt(length=PREFIX + 1):
    return random.Random(next(SEEDS)).choices(range(3, 2048), k=length)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
