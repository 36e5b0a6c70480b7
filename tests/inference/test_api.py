"""The HTTP API, through the official client, against transformers' own generate and forward."""

import json
from collections import Counter

import httpx
import openai
import pytest
import torch

from pulse_peers.inference.app import create_app
from pulse_peers.inference.engine import Engine
from tests.inference.serving import greedy, reference_model, serve
from tests.tiny import tiny_tokenizer

# The client marks its whole completions endpoint so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_PROMPT = "<|user|>Hello<|end|><|assistant|>"
NAME = "someone/tiny"


@pytest.fixture(scope="module")
def client(random_model, rounds):
    engine = Engine(random_model, rounds[0].weights, "cpu", 7, rounds[0].digest)
    with serve(create_app(lambda: engine, lambda: 7, NAME, "secret"), "secret") as client:
        yield client
    engine.close()


@pytest.fixture(scope="module")
def model(random_model):
    return reference_model(random_model)


def encode(text):
    return tiny_tokenizer().encode(text)


def expected(model, prompt, count):
    return tiny_tokenizer().decode(greedy(model, encode(prompt), count), skip_special_tokens=True)


def post(client, path, **request):
    return httpx.post(f"{client.base_url}{path}", headers={"Authorization": "Bearer secret"}, **request)


def test_models(client):
    assert [model.id for model in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).pulse["round"] == 7
    with pytest.raises(openai.NotFoundError, match=NAME):
        client.models.retrieve("other")


def test_completion_with_usage_and_version(client, model, rounds):
    raw = client.completions.with_raw_response.create(model=NAME, prompt="Once", temperature=0)
    reply, digest = raw.parse(), rounds[0].digest.hex()
    openai.types.Completion.model_validate(json.loads(raw.text))
    assert reply.choices[0].text == expected(model, "Once", 16)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 16, 20)
    assert reply.pulse == {"round": 7, "digest": digest}
    assert reply.system_fingerprint == f"round-7-{digest}"
    assert (raw.headers["x-pulse-round"], raw.headers["x-pulse-digest"]) == ("7", digest)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_chat_with_either_spelling_of_the_limit(client, model, limit):
    reply = client.chat.completions.create(model=NAME, messages=HELLO, temperature=0, **{limit: 9})
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert reply.choices[0].message.content == expected(model, HELLO_PROMPT, 9)
    assert reply.usage.completion_tokens == 9


def test_chat_continues_a_final_message_and_takes_text_parts(client, model):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
        {"role": "assistant", "content": "Answer: ", "refusal": None, "annotations": []},
    ]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    reply = client.chat.completions.create(
        model="any name",
        messages=messages,
        temperature=0,
        max_tokens=8,
        presence_penalty=0,
        extra_body=options,
    )
    assert reply.choices[0].message.content == expected(
        model, "<|system|>Be brief<|end|><|assistant|>Answer: ", 8
    )
    assert reply.model == NAME


def test_several_prompts_as_text_or_tokens_with_n(client, model):
    prompts = ["a", "a longer one", "a lot"]
    for given in (prompts, [encode(prompt) for prompt in prompts]):
        reply = client.completions.create(model=NAME, prompt=given, n=2, temperature=0, max_tokens=6)
        assert [choice.index for choice in reply.choices] == list(range(6))
        assert [c.text for c in reply.choices] == [expected(model, p, 6) for p in prompts for _ in range(2)]
        assert reply.usage.prompt_tokens == sum(len(encode(prompt)) for prompt in prompts)


def test_an_end_token_stops_a_choice(client):
    request = {
        "model": NAME,
        "prompt": "x",
        "n": 32,
        "seed": 0,
        "temperature": 2,
        "max_tokens": 40,
        "logprobs": 0,
    }
    choices = client.completions.create(**request).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "length"}
    assert all((len(c.logprobs.tokens) == 40) == (c.finish_reason == "length") for c in choices)
    assert (
        client.completions.create(**request, extra_body={"ignore_eos": True}).usage.completion_tokens
        == 32 * 40
    )


def test_streams_add_up_to_the_whole_reply(client):
    request = {"model": NAME, "n": 3, "seed": 1, "max_tokens": 30}
    whole = client.chat.completions.create(messages=HELLO, logprobs=True, **request)
    with client.chat.completions.stream(
        messages=HELLO, logprobs=True, stream_options={"include_usage": True}, **request
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert {chunk.system_fingerprint for chunk in chunks} == {whole.system_fingerprint}
    assert chunks[-1].usage == whole.usage
    for a, b in zip(whole.choices, streamed.choices, strict=True):
        assert (a.message.role, a.message.content) == (b.message.role, b.message.content)
        assert a.finish_reason == b.finish_reason
        # Random bytes split many characters between tokens.
        spelled = bytes(
            byte for entry in a.logprobs.content if "<|" not in entry.token for byte in entry.bytes
        )
        assert spelled.decode(errors="replace") == a.message.content

    texts = ["", "", ""]
    for chunk in client.completions.create(prompt=HELLO_PROMPT, stream=True, **request):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.message.content for choice in whole.choices]


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_that_span_tokens(client, model, stream):
    full = expected(model, "Once", 60)
    start = next(i for i in range(5, len(full)) if full[i : i + 2].isascii())
    stop = full[start : start + 2]
    for stops, text, reason in [
        (["never there", stop], full[: full.index(stop)], "stop"),
        (full[-1] + "never there", full, "length"),
    ]:
        reply = client.completions.create(
            model=NAME, prompt="Once", temperature=0, max_tokens=60, stop=stops, stream=stream
        )
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text, reason)


def test_a_seed_repeats_and_choices_differ(client):
    def texts(seed):
        return [c.text for c in client.completions.create(model=NAME, prompt="x", n=3, seed=seed).choices]

    assert texts(-5) == texts(-5) != texts(6)
    assert len(set(texts(6))) == 3
    assert texts(None) != texts(None)


def test_temperature_and_top_p_shape_the_distribution(client, model):
    with torch.no_grad():
        probabilities = (model(torch.tensor([encode("x")])).logits[0, -1] / 0.7).softmax(0)
        raw = model(torch.tensor([encode("x")])).logits[0, -1].log_softmax(0)
    ranked, tokens = probabilities.sort(descending=True)
    kept = int((ranked.cumsum(0) - ranked < 0.7).sum())
    assert 1 < kept < 50
    request = {"model": NAME, "prompt": "x", "n": 32, "max_tokens": 1, "temperature": 0.7, "top_p": 0.7}
    seen = Counter(
        int((raw - choice.logprobs.token_logprobs[0]).abs().argmin())
        for seed in range(25)
        for choice in client.completions.create(seed=seed, logprobs=0, **request).choices
    )
    assert set(seen) == set(tokens[:kept].tolist())
    for token, share in zip(
        tokens[:kept].tolist(), (ranked[:kept] / ranked[:kept].sum()).tolist(), strict=True
    ):
        assert seen[token] / 800 == pytest.approx(share, abs=4 * (share * (1 - share) / 800) ** 0.5)


def test_logprobs_are_the_models(client, model):
    prompt = encode(HELLO_PROMPT)
    tokens = greedy(model, prompt, 5)
    with torch.no_grad():
        top = (
            model(torch.tensor([prompt + tokens]))
            .logits[0, len(prompt) - 1 : -1]
            .log_softmax(-1)
            .topk(3)
            .values
        )
    request = {"model": NAME, "temperature": 0, "max_tokens": 5}
    chat = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=3, **request)
    content = chat.choices[0].logprobs.content
    text = client.completions.create(prompt=prompt, logprobs=3, **request).choices[0].logprobs
    for given, reference in [
        ([[entry.logprob for entry in token.top_logprobs] for token in content], top),
        ([list(entries.values()) for entries in text.top_logprobs], top),
        ([token.logprob for token in content], top[:, 0]),
        (text.token_logprobs, top[:, 0]),
    ]:
        torch.testing.assert_close(torch.tensor(given), reference, atol=1e-3, rtol=0)
    assert text.tokens == [token.token for token in content]


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"made_up": 1}, "made_up"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": [""]}, "stop"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(client, extra, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=NAME, messages=HELLO, extra_body=extra)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert param in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("request_", "field", "value"),
    [
        ({"prompt": "x" * 600}, "code", "context_length_exceeded"),
        ({"prompt": "x", "max_tokens": 512, "stream": True}, "code", "context_length_exceeded"),
        ({"prompt": "x", "n": 10**12}, "param", "n"),
        ({"prompt": "x", "suffix": "y"}, "param", "suffix"),
        ({"prompt": "x", "logit_bias": {"99999": 1}}, "param", "logit_bias"),
        *(({"prompt": prompt}, "param", "prompt") for prompt in ("", [], [[]], [-1], [10**30], [1.5], 3)),
    ],
)
def test_impossible_prompts(client, request_, field, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model=NAME, **request_)
    assert refusal.value.body[field] == value


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 5000, b'{"prompt": "\\ud800"}', b'{"prompt": "x", "top_p": NaN}'],
)
def test_malformed_bodies(client, body):
    response = post(client, "completions", content=body)
    assert (response.status_code, set(response.json()["error"])) == (
        400,
        {"message", "type", "param", "code"},
    )


def test_an_overlong_body_and_an_unknown_path(client):
    assert post(client, "completions", json={"prompt": "x" * 2**20}).status_code == 413
    assert post(client, "completions", content=iter([b" " * 2**19] * 3)).status_code == 413
    response = post(client, "embeddings", json={})
    assert (response.status_code, response.json()["error"]["type"]) == (404, "invalid_request_error")


def test_the_api_key_guards_all_but_health(client):
    with pytest.raises(openai.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").completions.create(model=NAME, prompt="x")
    assert refusal.value.code == "invalid_api_key"
    assert httpx.get(f"{client.base_url}models").status_code == 401
    assert httpx.get(str(client.base_url.join("/health"))).status_code == 200


def test_health_tells_loading_current_and_lagging_apart(make_engine, rounds):
    state = {"engine": None, "newest": 0}
    with serve(create_app(lambda: state["engine"], lambda: state["newest"], NAME, None)) as client:

        def health():
            response = httpx.get(str(client.base_url.join("/health")))
            return response.status_code, *map(response.json().get, ("status", "round", "digest"))

        assert health() == (503, "loading", None, None)
        with pytest.raises(openai.InternalServerError, match="still loading"):
            client.completions.create(model=NAME, prompt="x")
        state["engine"] = make_engine()
        assert health() == (200, "current", 0, rounds[0].digest.hex())
        state["newest"] = 1
        assert health() == (200, "lagging", 0, rounds[0].digest.hex())
        state["engine"].apply([rounds[1].patch], 1, rounds[1].digest)
        assert health() == (200, "current", 1, rounds[1].digest.hex())


@pytest.mark.parametrize(
    ("headers", "key", "on_loopback", "status"),
    [
        ({"Host": "rebound.example"}, None, True, 403),
        ({"Origin": "https://site.example", "Content-Type": "text/plain"}, None, True, 403),
        ({"Origin": "app://chat", "Content-Type": "application/json"}, None, True, 503),
        ({"Host": "localhost:8000"}, None, True, 503),
        ({"Host": "[::1]:8000"}, None, True, 503),
        ({"Host": "proxied.example", "Authorization": "Bearer k"}, "k", True, 503),
        ({"Host": "server.example"}, None, False, 503),
    ],
)
async def test_a_web_site_cannot_use_a_keyless_server_on_loopback(headers, key, on_loopback, status):
    """503 is from past the guard, where the model is still loading."""
    transport = httpx.ASGITransport(create_app(lambda: None, lambda: 0, NAME, key, on_loopback))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers=headers) as client:
        assert (await client.post("/v1/completions", content=b"{}")).status_code == status
        if "Host" in headers:
            assert (await client.get("/health")).status_code == status
