"""What evaluation harnesses and chat front ends send, and what careless clients do."""

import asyncio
import json
import logging
import socket
import threading
from contextlib import AsyncExitStack

import httpx
import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from pulse_peers import http_server
from pulse_peers.inference.app import create_app
from pulse_peers.inference.bodies import ChatBody, CompletionBody
from pulse_peers.inference.choice import Choice
from pulse_peers.inference.engine import Engine
from pulse_peers.inference.interface import RequestError, Sampling
from pulse_peers.inference.sampler import Pick
from pulse_swarm.models.chat import ChatTokenizer
from tests.inference.serving import Request, greedy, reference_model, serve
from tests.tiny import make_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def client(random_model, rounds):
    engine = Engine(random_model, rounds[0].weights, "cpu", 0, rounds[0].digest)
    with serve(create_app(lambda: engine, lambda: 0, "m", None)) as client:
        yield client
    engine.close()


def byte_fallback_tokenizer():
    """As Llama 2's: a start token, a mark for spaces, and a token for each byte of what it does not know."""
    pieces = ["<unk>", "<s>", "\u2581", "\u2581sea", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>", byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}{{ m.name }}{{ m.content }}{% endfor %}{{ ending }}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", chat_template=template)


@pytest.fixture(scope="module")
def fallback_model(tmp_path_factory):
    folder = make_tiny_model(tmp_path_factory.mktemp("fallback"), primed=False)
    byte_fallback_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("limit", [0, 1, 4])
def test_echo_scores_the_prompt_as_the_model_does(client, random_model, limit, monkeypatch):
    monkeypatch.setattr("pulse_swarm.rl.logprobs.CHUNK_LOGITS", 3 * len(tiny_tokenizer()))
    model, texts = reference_model(random_model), ["<|user|>Rivers", "a", "Bread"]
    request = {"temperature": 0, "max_tokens": limit, "logprobs": 1, "echo": True}
    reply = client.completions.create(model="m", prompt=texts, **request)
    assert reply.usage.completion_tokens == 3 * limit
    for text, choice in zip(texts, reply.choices, strict=True):
        tokens = tiny_tokenizer().encode(text)
        written = greedy(model, tokens, limit) if limit else []
        tokens += written
        with torch.no_grad():
            logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        given = choice.logprobs
        assert (choice.text, choice.finish_reason) == (
            text + tiny_tokenizer().decode(written, True),
            "length",
        )
        assert given.token_logprobs[0] is given.top_logprobs[0] is None
        assert given.token_logprobs[1:] == pytest.approx(logprobs[range(len(logprobs)), tokens[1:]], abs=1e-3)
        assert [max(top.values()) for top in given.top_logprobs[1:]] == pytest.approx(
            logprobs.amax(-1), abs=1e-3
        )


def test_an_echo_may_fill_the_context_and_ends_with_the_generated_token_even_if_that_stops(client):
    request = {"max_tokens": 1, "logprobs": 0, "echo": True, "logit_bias": {0: 100}}
    choice = client.completions.create(model="m", prompt=[40] * 512, **request).choices[0]
    assert (choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("stop", 513)


def test_what_chat_front_ends_send_is_served(client, random_model):
    extras = {"top_k": 1, "min_p": 0.05, "repetition_penalty": 1.3, "chat_template_kwargs": {"unread": 1}}
    reply = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "Hello", "name": "someone"}],
        max_tokens=30,
        tool_choice="auto",
        parallel_tool_calls=True,
        metadata={"chat": "1"},
        service_tier="auto",
        reasoning_effort="low",
        extra_body=extras | {"add_special_tokens": False},
    )
    model, prompt = (
        reference_model(random_model),
        tiny_tokenizer().encode("<|user|>Hello<|end|><|assistant|>"),
    )
    plain = greedy(model, prompt, 30)
    model.generation_config.repetition_penalty = 1.3
    assert greedy(model, prompt, 30) != plain
    assert reply.choices[0].message.content == tiny_tokenizer().decode(greedy(model, prompt, 30), True)


@pytest.mark.parametrize(
    "extra",
    [
        {"tools": [{"type": "function"}], "tool_choice": "auto"},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"structured_outputs": {"choice": ["a"]}},
        {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]},
        {"messages": [{"role": "tool", "content": "3"}]},
    ],
)
def test_tools_and_constraints_are_pointed_to_vllm(client, extra):
    with pytest.raises(openai.BadRequestError, match="--engine vllm"):
        client.chat.completions.create(model="m", messages=HELLO, extra_body=extra)


def test_start_tokens_names_and_template_options_reach_the_prompt(fallback_model, rounds):
    engine = Engine(fallback_model, rounds[0].weights, "cpu", 0, rounds[0].digest)
    with serve(create_app(lambda: engine, lambda: 0, "m", None)) as client:

        def length(kind, extra=None, **request):
            return kind.create(model="m", max_tokens=1, extra_body=extra, **request).usage.prompt_tokens

        assert length(client.completions, prompt="<s>hi") == 4
        assert length(client.completions, {"add_special_tokens": False}, prompt="<s>hi") == 3
        chat = client.chat.completions
        assert length(chat, messages=HELLO) == 6
        assert length(chat, messages=[HELLO[0] | {"name": "me"}]) == 8
        assert length(chat, {"chat_template_kwargs": {"ending": "abc"}}, messages=HELLO) == 9
        with pytest.raises(openai.BadRequestError, match="not an option"):
            length(chat, {"chat_template_kwargs": {"chat_template": "x"}}, messages=HELLO)
    engine.close()


@pytest.mark.parametrize("prompt", ["hi 🙂\n", "hi", "日本", ""])
@pytest.mark.parametrize(("cut", "text"), [(0, "🌊 sea🌊🌊"), (1, "🌊 sea🌊" + 3 * "\ufffd")])
def test_bytes_of_the_prompt_do_not_spoil_the_reply(fallback_model, prompt, cut, text):
    tokenizer = ChatTokenizer(fallback_model)
    wave = tokenizer.encode("🌊", add_special_tokens=False)
    tokens = [*wave, 3, *wave, *wave[: 4 - cut]]
    choice = Choice(0, tokenizer.encode(prompt), Sampling(), len(tokens), tokenizer)
    assert "".join(choice.advance(Pick(token, 0.0, None), None)[1].text for token in tokens) == text


def test_huge_requests_are_refused_before_much_work(make_engine, monkeypatch):
    engine, read = make_engine(), []
    encode = engine._tokenizer.encode
    monkeypatch.setattr(engine._tokenizer, "encode", lambda text: read.append(len(text)) or encode(text))
    monkeypatch.setattr(engine._tokenizer, "encode_chat", None)
    for call in (
        lambda: engine.encode("x " * 500_000),
        lambda: engine.encode_chat([{"role": "user", "content": "x " * 500_000}], False, {}),
        lambda: engine.encode_chat([{"role": "user", "content": ""}] * 35_000, False, {}),
    ):
        with pytest.raises(RequestError, match="far more than the 512 tokens"):
            call()
    assert sum(read) < 60_000
    for kind, body in [
        (ChatBody, {"messages": [{}] * 300_000}),
        (CompletionBody, {"prompt": [[0.5] * 200_000]}),
    ]:
        with pytest.raises(ValueError, match=r"^[12] validation errors? "):
            kind.model_validate(body)


async def test_shutting_down_ends_a_stream_with_an_error_and_logs_nothing(make_engine, monkeypatch, caplog):
    monkeypatch.setattr(http_server, "GRACE_SECONDS", 0)
    engine, gate = make_engine(), threading.Event()
    app, server = create_app(lambda: engine, lambda: 0, "m", None), AsyncExitStack()
    holder = await asyncio.to_thread(Request, engine, 1, hold=True)
    body = {"prompt": "x", "max_tokens": 500, "ignore_eos": True, "stream": True}

    async def hold_after_the_first_token():
        while not engine._scheduler._waiting:
            await asyncio.sleep(0.01)
        engine.submit([[40]], Sampling(1), lambda _: gate.wait(120))
        holder.release()

    def close():
        engine._scheduler._closed = True
        gate.set()
        engine.close()

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as stuck,
    ):
        stuck.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        await server.enter_async_context(http_server.serve_http(app, listener, close))
        holding = asyncio.create_task(hold_after_the_first_token())
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
        async with (
            httpx.AsyncClient(timeout=120) as client,
            client.stream("POST", url, json=body) as response,
        ):
            await holding
            await server.aclose()
            *_, last, done = [line.removeprefix("data: ") async for line in response.aiter_lines() if line]
    assert "shutting down" in json.loads(last)["error"]["message"] and done == "[DONE]"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
