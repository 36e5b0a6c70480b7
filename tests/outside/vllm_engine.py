"""`--engine vllm` against the real vLLM. scripts/check_vllm runs this file."""

from statistics import fmean

import httpx
import psutil
import pytest
import torch
import transformers

from pulse_swarm.rl.grpo import GrpoLearner
from tests.inference.served_by_vllm import clients_at_work, running_vllm, until
from tests.inference.serving import make_rounds
from tests.inference.test_adapters import PROMPT, distance, make_adapter_rounds, peft_logprobs
from tests.outside import vllm_here
from tests.swarm.harness import Cluster, is_running
from tests.tiny import make_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.timeout(900)

# Longer than a block of vLLM's prefix cache, so that a stale cache would show.
PROMPTS = [f"Client {i} has a good deal to say, and says" + "!" * i for i in range(8)]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="module", autouse=True)
def platform(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in vllm_here.environment(tmp_path_factory.mktemp("platform")).items():
            patch.setenv(name, value)
        yield


def make_model(folder, family, **settings):
    common = {
        "vocab_size": len(tiny_tokenizer()),
        "num_hidden_layers": 2,
        "eos_token_id": 0,
        "bos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **common, **SIZES, **settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


async def greedy_answers(client):
    request = {"temperature": 0, "max_tokens": 12, "logprobs": 0}
    replies = [(await client.post("/v1/completions", json=request | {"prompt": p})).json() for p in PROMPTS]
    return [(r["choices"][0]["text"], r["choices"][0]["logprobs"]["token_logprobs"]) for r in replies]


@pytest.mark.parametrize(
    ("family", "settings", "patches", "in_place"),
    [
        ("llama", {"tie_word_embeddings": True}, 50, True),
        ("qwen2", {"tie_word_embeddings": False}, 3, True),
        ("qwen3", {"tie_word_embeddings": True, "head_dim": 64}, 3, True),
        ("granite", {"tie_word_embeddings": True}, 3, False),
    ],
)
async def test_under_load_no_request_fails_and_the_result_is_a_fresh_vllms(
    family, settings, patches, in_place, tmp_path, caplog
):
    caplog.set_level("INFO", "pulse_peers")
    model = make_model(tmp_path / "model", family, **settings)
    rounds = make_rounds(model, tmp_path, patches)
    async with running_vllm(model, rounds[0], tmp_path / "scratch", vllm_here.OPTIONS) as served:
        assert served.engine.supervisor.in_place == in_place, caplog.text
        before = await greedy_answers(served.client)
        async with clients_at_work(served.client, PROMPTS) as replies:
            for number in range(1, patches + 1):
                await served.answered(replies, number - 1)
                await served.apply(rounds, number)
        patched = await greedy_answers(served.client)
        assert not in_place or await served.engine.supervisor.verify(served.engine.supervisor.process)
        assert {number for number, _ in replies} >= set(range(patches))
        assert caplog.text.count("reloading vLLM") == (0 if in_place else patches)
        assert caplog.text.count("starting vLLM") == 1
        print(f"{family}: {len(replies)} replies over {patches} patches, none failed")

        # After a crash, a fresh vLLM starts from an export that has the sealed digest.
        server = psutil.Process(served.engine.supervisor.process.child.pid)
        old = [server, *server.children(recursive=True)]
        next(process for process in old if "EngineCor" in process.name()).kill()
        await until(lambda: not served.engine.ready)
        assert (await served.client.get("/health")).status_code == 503
        await until(lambda: served.engine.ready, 600)
        assert served.engine.version == (patches, rounds[-1].digest) and not any(map(is_running, old))
        assert patched == await greedy_answers(served.client) != before


async def test_an_adapter_is_served_as_peft_computes_it(tmp_path):
    layers = ["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"]
    model = make_model(tmp_path / "model", "llama", tie_word_embeddings=False)
    settings = {"target_modules": layers, "rank_pattern": {"v_proj": 12}, "use_rslora": True}
    rounds = make_adapter_rounds(model, tmp_path, [0, 0.02, 0.02], **settings)
    async with running_vllm(
        tmp_path / "0", rounds[0], tmp_path / "scratch", vllm_here.OPTIONS, model
    ) as served:
        for number in (1, 2):
            await served.apply(rounds, number)
            # vLLM gives no log-probabilities of a prompt once lm_head is adapted.
            request = {"prompt": [PROMPT[:end] for end in range(1, len(PROMPT))], "max_tokens": 1}
            request |= {"temperature": 0, "logprobs": 0, "return_token_ids": True}
            reply = (await served.client.post("/v1/completions", json=request)).json()
            assert reply["pulse"] == {"round": number, "digest": rounds[number].digest.hex()}
            found = [choice["logprobs"]["token_logprobs"][0] for choice in reply["choices"]]
            tokens = [choice["token_ids"][0] for choice in reply["choices"]]
            own, before = (
                distance(found, peft_logprobs(model, tmp_path / str(n), tokens)) for n in (number, number - 1)
            )
            print(f"round {number}: {own:.4f} from PEFT, and {before:.4f} from the round before")
            assert own < before / 5  # vLLM computes in BF16


def never_sample():
    GrpoLearner._sample = None


def test_a_trainer_learns_from_its_rollouts_alone(tmp_path):
    rounds = 12
    with Cluster(tmp_path, make_tiny_model(tmp_path / "model")) as cluster:
        cluster.init(inner_steps=3, prompts_per_step=16, rounds=rounds, outer_momentum=0.5, temperature=0.9)
        cluster.bootstrap()
        flags = ["--engine", "vllm", "--rollouts", "--evaluate-every", rounds, "--api-key", "secret"]
        flags += ["--home", tmp_path / "server", "--port", 0, "--metrics", tmp_path / "server.jsonl"]
        server = cluster.spawn("serve", cluster.join, *flags, "--", *vllm_here.OPTIONS)
        server.metrics, server.expected = tmp_path / "server.jsonl", True
        cluster.until(lambda: server.events("evaluated"), 600)
        trainer = cluster.add("train", "trainer", "--rollouts", "remote", "--seed", 0, prepare=[never_sample])
        cluster.until(lambda: len(server.events("evaluated")) == 2, 600)

        trained, (before, after) = trainer.events("trained"), server.events("evaluated")
        print(f"accuracy {before['accuracy']:.2f} to {after['accuracy']:.2f} on vLLM's rollouts")
        assert all(event["remote_groups"] == 16 * event["steps"] > 0 for event in trained)
        assert after["accuracy"] > before["accuracy"] + 0.2
        assert fmean(event["reward"] for event in trained[-3:]) > trained[0]["reward"] + 0.05
        assert "patched in place" in server.log and "reloading" not in server.log

        url = server.events("listening")[0]["url"]
        body = {"messages": [{"role": "user", "content": "Which is smaller, 71 or 18?"}], "max_tokens": 3}
        assert httpx.post(f"{url}/chat/completions", json=body).status_code == 401
        key = {"Authorization": "Bearer secret"}
        reply = httpx.post(f"{url}/chat/completions", json=body, headers=key, timeout=120).json()
        assert (
            reply["pulse"] == {"round": rounds, "digest": after["digest"]} and reply["choices"][0]["message"]
        )

        family = psutil.Process(server.process.pid).children(recursive=True)
        sockets = [c for process in family if process.name() != "p2pd" for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} <= {"127.0.0.1", "::1"}
        assert server.stop() == 0 and not any(map(is_running, family))
