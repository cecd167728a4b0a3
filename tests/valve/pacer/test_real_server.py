"""Stock clients get the same from a real vLLM server through the pacer, over TLS, as without it."""

import json
import re
import ssl
import subprocess

import anthropic
import httpx
import openai
import pytest

from benchmarks.pacer.process import PacerProcess
from tests.valve.pacer.clients import CHAT, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "Name a colour."
MESSAGES = [{"role": "user", "content": PROMPT}]
TOKENS = 3


class Clients:
    def __init__(self, url, served, certificate, api_key=None):
        self.url, self.model, self.certificate = url, served.model, certificate
        self.api_key = api_key or served.api_key
        self.tls = ssl.create_default_context(cafile=certificate)
        self.openai = openai.OpenAI(
            base_url=url + "/v1",
            api_key=self.api_key,
            http_client=openai.DefaultHttpxClient(verify=self.tls),
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url,
            auth_token=self.api_key,
            http_client=anthropic.DefaultHttpxClient(verify=self.tls),
        )

    def chat(self, stream, max_tokens=TOKENS):
        reply = self.openai.chat.completions.create(
            model=self.model, messages=MESSAGES, temperature=0, max_tokens=max_tokens, stream=stream
        )
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content

    def completions(self, stream):
        reply = self.openai.completions.create(
            model=self.model, prompt="One, two,", temperature=0, max_tokens=TOKENS, stream=stream
        )
        return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))

    def responses(self, stream):
        reply = self.openai.responses.create(
            model=self.model, input=PROMPT, temperature=0, max_output_tokens=TOKENS, stream=stream
        )
        if not stream:
            return reply.output_text
        events = list(reply)
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert text == events[-1].response.output_text
        return text

    def messages(self, stream):
        request = {"model": self.model, "messages": MESSAGES, "max_tokens": TOKENS}
        request["extra_body"] = {"temperature": 0}
        if not stream:
            return self.anthropic.messages.create(**request).content[0].text
        with self.anthropic.messages.stream(**request) as events:
            return events.get_final_text()

    def curl(self, stream):
        request = {"model": self.model, "messages": MESSAGES, "max_tokens": TOKENS}
        body = json.dumps(request | {"temperature": 0, "stream": stream})
        headers = ["-H", f"Authorization: Bearer {self.api_key}", "--json", body]
        command = ["curl", "-fsS", "--compressed", "--cacert", self.certificate, *headers]
        output = subprocess.check_output([*command, self.url + CHAT], text=True)
        if not stream:
            return json.loads(output)["choices"][0]["message"]["content"]
        # Only the text can be compared: a busy vLLM puts several tokens in one chunk.
        *chunks, done = re.findall(r"^data: (.*)\n\n", output, re.MULTILINE)
        assert done == "[DONE]"
        return "".join(json.loads(chunk)["choices"][0]["delta"]["content"] for chunk in chunks)


@pytest.fixture(scope="module")
def front(served, tls_flags):
    # The wait is long so that statuses survive on a loaded machine.
    flags = ("--first-step", "100ms", "--status-wait", "1h")
    with PacerProcess(served.url, *tls_flags, *flags) as pacer:
        yield pacer


@pytest.fixture
def paced(front, served, certificate):
    return Clients(front.url, served, certificate[0])


@pytest.mark.parametrize("call", ["chat", "completions", "responses", "messages", "curl"])
def test_the_content_is_the_same(served, certificate, paced, call):
    direct = getattr(Clients(served.url, served, certificate[0]), call)(stream=True)
    assert direct
    assert getattr(paced, call)(stream=True) == direct
    assert getattr(paced, call)(stream=False) == direct


@pytest.mark.parametrize("stream", [True, False])
def test_vllms_key_check_and_errors_hold(front, served, certificate, paced, stream):
    stranger = Clients(front.url, served, certificate[0], api_key="wrong")
    with pytest.raises(openai.AuthenticationError):
        stranger.chat(stream)
    with pytest.raises(anthropic.AuthenticationError):
        stranger.messages(stream)
    with pytest.raises(openai.BadRequestError, match="2048"):
        paced.chat(stream, max_tokens=10**6)


def test_health_and_models_pass_and_metrics_do_not(served, paced):
    assert [model.id for model in paced.openai.models.list()] == [served.model]
    for path, status in (("/health", 200), ("/metrics", 403)):
        assert httpx.get(served.url + path, timeout=60).status_code == 200
        assert httpx.get(paced.url + path, verify=paced.tls, timeout=60).status_code == status


def test_a_hang_up_stops_the_model(served, paced):
    def metric(name):
        text = httpx.get(served.url + "/metrics", timeout=60).text
        return float(re.search(rf"^vllm:{name}\S* (\S+)", text, re.MULTILINE)[1])

    before = metric("generation_tokens_total")
    request = {"model": served.model, "prompt": "One,", "max_tokens": 1900, "stream": True}
    with paced.openai.completions.create(**request, extra_body={"ignore_eos": True}) as chunks:
        next(chunks)
        wait_until(lambda: metric("num_requests_running") == 1)
    wait_until(lambda: metric("num_requests_running") == 0)
    assert metric("generation_tokens_total") - before < 1900
