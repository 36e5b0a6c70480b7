import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data.building import build_task
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.rewards import checker
from pulse_swarm.tasks.rewards.checker import Checker
from pulse_swarm.tasks.rewards.scoring import Scorer, load_scorers
from pulse_swarm.tasks.task import Completion, Example, RewardFailed
from tests.tasks.plugin import install_rewards

CASES = [
    (
        {"name": "exact"},
        [(" New  York\n", "New York", 1), ("new york", "New York", 0), ("Zoe\u0308", "Zoë", 1)],
    ),
    (
        {"name": "exact", "pattern": "<a>(.*?)</a>"},
        [("<a>x</a> or <a>\ny</a>", "y", 1), ("<a>y</a> or <a>x</a>", "y", 0), ("y", "y", 0)],
    ),
    (
        {"name": "numeric"},
        [
            ("3 and 4 make $1,200.00.", "1200", 1),
            ("1200, or rather 7", "1200", 0),
            ("pages 10-12", "12", 0),
            ("pages 10-12", "-12", 0),
            ("it is -12", "12", 0),
            ("\N{MINUS SIGN}.5", "-1/2", 1),
            ("1, 2,3", "3", 0),
            ("1e3", "1000", 1),
            ("1/0", "0", 0),
            ("none", "0", 0),
            ("12345678901234567891", "12345678901234567890", 0),
            (r"\boxed{\frac{3}{4}}", "4", 0),
            (r"\boxed{\frac{3}{4}}", "3/4", 1),
            (r"$-\dfrac34$", "-0.75", 1),
            (r"1\frac{1}{2} cups", "1.5", 1),
            (r"\boxed{\frac{x}{4}}", "4", 0),
            (r"\boxed{2\sqrt{3}}", "3", 0),
            (r"\boxed{3\pi}", "3", 0),
            ("2^3", "3", 0),
            ("2^3 = 8", "8", 1),
            ("12 cm^2", "12", 1),
            ("12 cm2", "12", 1),
            (r"\boxed{12 \text{ cm}^{2}}", "12", 1),
            (r"\boxed{10,\!080}", "10080", 1),
            (r"\boxed{10\,080}", "10080", 1),
            (r"1.5 \times 10^{-3}", "0.0015", 1),
            (r"\boxed{31} remain after day 2", "31", 1),
            (r"\boxed{31} remain after day 2", "2", 0),
            (r"In \boxed{} goes 5", "5", 1),
            ("答案是-5", "-5", 1),
            ("答案是-5", "5", 0),
            ("ตอบ-.5", "-0.5", 1),
            ("route A-5", "5", 1),
        ],
    ),
    ({"name": "numeric", "pattern": "<a>(.*)</a>"}, [("<a>3, 7</a>", "7", 0), ("<a>So 7.</a> 3", "7", 1)]),
    ({"name": "numeric", "tolerance": 0.01}, [("3.14", "3.14159", 1), ("3.1", "3.14159", 0)]),
    ({"name": "regex", "pattern": r"^<t>.*</t>\d$"}, [("<t>a\nb</t>1", "", 1), ("so <t></t>1", "", 0)]),
    ({"name": "regex", "pattern": r"^\d+(\.\d+)?$"}, [("12", "", 1), ("1.5", "", 1), ("x", "", 0)]),
    ({"name": "exact", "pattern": r"<(\d)>|\[(\d)]"}, [("<1>", "1", 1), ("[2]", "2", 1)]),
    (
        {"name": "math"},
        [
            (r"9 * 2 = 18 dollars, so \boxed{18}.", "18", 1),
            ("The answer is 1,000.", "1000", 1),
            (r"\boxed{17}", "18", 0),
            (r"\boxed{0.5}", r"\frac{1}{2}", 1),
            (r"\boxed{\sqrt{8}}", r"Since $x^2 = 8$, it is $\boxed{2\sqrt{2}}$.", 1),
            (r"\boxed{8}", r"Since $x^2 = 8$, it is $\boxed{2\sqrt{2}}$.", 0),
            (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
            (r"\boxed{\frac{", "1", 0),
            (r"\boxed{0.00001}", "1e-05", 1),
            (r"\boxed{3e8}", "300000000", 1),
            (r"\boxed{3 \times 10^8}", "3e8", 1),
            (r"\boxed{2e-1}", "2e - 1", 1),
            (r"\boxed{2e-1}", "0.2", 1),
            ("Final Answer: **58**", "58", 1),
            ("**Final Answer:** 58", "58", 1),
            (r"\boxed{0.0000004}", "0.0000002", 0),
            (r"\boxed{0.0000004}", "0", 0),
            (r"\boxed{0.0000002}", "0.0000002", 1),
            (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        ],
    ),
]


@pytest.mark.parametrize(("reward", "cases"), CASES)
def test_built_in_rewards_off_the_main_thread(reward, cases):
    check = Checker(Reward(**reward))
    with ThreadPoolExecutor(2) as threads:
        scores = threads.map(lambda case: check(case[0], case[1], {}), cases)
    assert [(text, answer, score) for (text, answer, _), score in zip(cases, scores, strict=True)] == cases


def test_a_check_that_never_ends_scores_nothing_and_the_next_one_works(monkeypatch, caplog):
    monkeypatch.setattr(checker, "CHECK_SECONDS", 0.2)
    check = Checker(Reward(name="regex", pattern="^(a+)+$"))
    assert [check(text, "", {}) for text in ("a" * 99 + "b", "aaa")] == [0, 1]
    assert caplog.text.count("gave up") == 1
    child = check._child
    del check
    assert child.poll() is not None


def test_generated_tasks_keep_their_own_scorer_and_run_no_text(tmp_path):
    import reasoning_gym

    options = {"min_terms": 2, "max_terms": 2}
    built = build_task("gym:chain_sum", DataSettings(size=30, options=options))
    own = reasoning_gym.create_dataset("chain_sum", size=30, seed=0, **options)
    entries = {entry["question"]: entry for entry in own}
    for example in built.task.held_out():
        entry = entries[example.messages[0]["content"]]
        for text in (entry["answer"], "wrong"):
            assert built.task.reward(example, f"So <answer>{text}</answer>") == own.score_answer(text, entry)
        assert built.task.reward(example, entry["answer"]) == 1
    task = build_task("gym:leg_counting", DataSettings(size=10)).task
    (example,) = task.held_out()
    replies = [form.format(example.answer) for form in ("{}1", "-{}", "The answer is {}.", "So {} legs.")]
    assert [task.reward(example, reply) for reply in replies] == [0, 0, 1, 1]
    task.scorers = [Scorer("gym", 1, lambda *_: [1, 0.9])]
    assert task.accuracy([example] * 2, [Completion("")] * 2) == 0.5

    # A run's owner can skip the refusal at `init`, so the volunteer's process has to hold by itself.
    matrices = reasoning_gym.create_dataset("spiral_matrix", size=1, seed=0)
    columns, mark = {"gym": "spiral_matrix", "options": "{}", "entry": matrices[0]}, tmp_path / "mark"
    text, check = f"[open({str(mark)!r}, 'w').close()]", built.task.scorers[0].score.args[0]
    assert check(matrices[0]["answer"], "", columns) == 1
    assert check(text, "", columns) < 1 and not mark.exists()
    matrices.score_answer(text, matrices[0])
    assert mark.exists()

    for source, settings, expected in [
        ("gym:spiral_matrix", {}, "would run the model's text as code"),
        ("gym:chain_summ", {}, r"did you mean gym:chain_sum\?"),
        ("gym:chain_sum", {"options": {"terms": 2}}, "it takes .*max_terms"),
    ]:
        with pytest.raises(PulseError, match=expected):
            build_task(source, DataSettings(size=4, **settings))


@pytest.fixture
def sums(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_rewards(tmp_path))
    rows = [{"question": f"{n}+{n}", "solution": str(2 * n), "bonus": n} for n in range(1, 4)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(tmp_path / "sums.jsonl")


def test_rewards_add_up_by_weight_and_the_first_is_the_accuracy(sums):
    rewards = [Reward(name="numeric", weight=2.0), Reward(name="bonus", weight=0.5), Reward(name="later")]
    task = build_task(sums, rewards=rewards).task
    (example,) = task.held_out()
    completions = [Completion(example.answer, [1, 2, 3]), Completion("0", [1])]
    bonus = int(example.answer) / 2
    assert task.rewards([example] * 2, completions) == [2 + bonus / 2 + 3, bonus / 2]
    assert task.accuracy([example] * 2, completions) == 0.5
    by_name = {"numeric": [1, 0], "bonus": [bonus, bonus], "later": [3, None]}
    assert task.scores([example] * 2, completions).by_name == by_name


def test_a_completion_on_which_no_reward_has_a_say_has_no_total(sums):
    task = build_task(sums, rewards=[Reward(name="later")]).task
    assert task.rewards(task.held_out() * 2, [Completion("", [1, 2]), Completion("", [1])]) == pytest.approx(
        [2, math.nan], nan_ok=True
    )


def test_a_reward_that_is_named_twice_is_told_apart_by_its_place(sums):
    task = build_task(sums, rewards=[Reward(name="regex", pattern=letter) for letter in "ab"]).task
    assert task.scores(task.held_out(), [Completion("b")]) == ([1], {"regex": [0], "regex_2": [1]})


@pytest.mark.parametrize("chat", [True, False])
def test_a_custom_reward_gets_what_trl_would_give_it(sums, chat):
    from tests.tasks import plugin

    task = build_task(sums, DataSettings(chat=chat), [Reward(name="bonus")]).task
    (example,) = task.held_out()
    task.rewards([example], [Completion("text", [7])])
    question, given = example.messages[0]["content"], plugin.CALLS[-1]
    assert given["prompts"] == [[{"role": "user", "content": question}] if chat else question]
    assert given["completions"] == [[{"role": "assistant", "content": "text"}] if chat else "text"]
    assert (given["completion_ids"], given["solution"]) == ([[7]], [example.answer])


@pytest.mark.parametrize(
    ("reward", "error", "expected"),
    [
        ({"name": "bonuss"}, PulseError, r"'bonuss' is not installed \(did you mean bonus\?\)"),
        ({"name": "os:system"}, PulseError, "not installed"),
        ({"name": "unloadable"}, PulseError, "does not load"),
        ({"name": "short"}, RewardFailed, "0 numbers for 1 completions"),
        ({"name": "broken"}, RewardFailed, r"TypeError at \S+tests/tasks/plugin.py, line 22: the JSON"),
        ({"name": "regex"}, PulseError, "has no pattern"),
        ({"name": "gym"}, PulseError, "only gym:NAME"),
        ({"name": "bonus", "pattern": "a"}, PulseError, "only a built-in reward"),
        ({"name": "exact", "tolerance": 0.1}, PulseError, "only the numeric"),
    ],
)
def test_a_bad_reward_is_refused(sums, reward, error, expected):
    with pytest.raises(error, match=expected):
        build_task(sums, rewards=[Reward(**reward)])


@pytest.mark.parametrize(
    ("prefill", "completion"),
    [
        ("", Completion("8", (), "<think>so 7</think> ")),
        ("", Completion("8", (), "so 7</think> ", opening="<think>")),
        ("", Completion("<think>so 7</think> 8")),
        ("<think>", Completion("so 7</think> 8")),
    ],
)
def test_a_pattern_reads_the_thought_only_if_it_names_its_marks(prefill, completion):
    patterns = (r"^<think>.+</think>\s*8", r"\[/?THINK\]|so 7", "so 7", "^8")
    scorers = load_scorers([Reward(name="regex", pattern=pattern) for pattern in patterns])
    assert [scorer.score([Example([], "", prefill)], [completion])[0] for scorer in scorers] == [1, 1, 0, 1]


def test_a_reply_closes_the_mark_that_its_prefill_opened():
    (scorer,) = load_scorers([Reward(name="text")])
    examples = [Example([], "red", prefill) for prefill in ("So <answer>", r"It is \boxed{")]
    assert scorer.score(examples, [Completion("red</answer> or so"), Completion("red} or so")]) == [1, 1]


def test_a_thought_that_never_ends_is_no_answer():
    (scorer,) = load_scorers([Reward(name="numeric")])
    assert scorer.score(
        [Example([], "4")] * 2, [Completion("<think>4"), Completion("<think>3</think>4")]
    ) == [0, 1]
