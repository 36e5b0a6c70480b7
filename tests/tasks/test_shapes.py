"""The common shapes of RL data: read rightly with no settings, or refused with the setting to add."""

import json
import tomllib

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data import building, tables
from tests.tasks.test_data import as_csv, build, every, pairs

LETTER = "\n\nAnswer with the letter of the right option."
COLOURS = [
    ("Sea?\n\nA. red\nB. blue\nC. tan" + LETTER, "B"),
    ("Soil?\n\nA. red\nB. blue\nC. tan" + LETTER, "C"),
]
SUMS = [("3 + 4?", "7"), ("9 * 200?", "1800")]
TEXTS = ["red", "blue", "tan"]
LABELLED = [{"text": text, "label": label} for text, label in zip(TEXTS, "ABC", strict=True)]
ARRAY = "['red' \"blue\"\n 'tan']"


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def sums(row):
    return lines(*(row(question, answer) for question, answer in SUMS))


def colours(sea, soil, **options):
    return lines(
        {"question": "Sea?", **options, "answer": sea}, {"question": "Soil?", **options, "answer": soil}
    )


def turns(question, answer=None):
    reply = [{"role": "assistant", "content": answer}] if answer else []
    return [{"role": "user", "content": question}, *reply]


ROWS = [{"input": question, "target": answer} for question, answer in SUMS]
NO_UNITS = [("When?", "3 pm"), ("How many?", "2 million"), ("Which day?", "4 March")]
INLINE = ["Sea? A) red B) blue C) tan", "Soil?\n(a) red\n(b) blue\n(c) tan"]
BY_LETTER = list(zip(INLINE, "BC", strict=True))
SHAPES = {
    "hashes": (
        sums(lambda q, a: {"question": q, "answer": f"In 2 steps.\n#### {int(a):,}"}),
        SUMS,
        "numeric",
    ),
    "answer is": (
        sums(lambda q, a: {"query": q, "response": f"2 steps. The answer is: {a}"}),
        SUMS,
        "numeric",
    ),
    "tags": (sums(lambda q, a: {"messages": turns(q, f"2 steps <answer>{a}</answer>")}), SUMS, "numeric"),
    "boxed": (
        sums(lambda q, a: {"problem": q, "solution": rf"So $\boxed{{\frac{{{a}}}{{11}}}}$, not 2."}),
        [(q, rf"\frac{{{a}}}{{11}}") for q, a in SUMS],
        "math",
    ),
    "latex": (
        as_csv(rows=[*SUMS, ("Root?", r"2\sqrt{3}"), ("Tiny?", "1e-05"), ("Huge?", "3e8")]),
        [*SUMS, ("Root?", r"2\sqrt{3}"), ("Tiny?", "1e-05"), ("Huge?", "3e8")],
        "math",
    ),
    "final answer": (
        sums(lambda q, a: {"problem": q, "solution": "Hm.", "final_answer": [a]}),
        SUMS,
        "numeric",
    ),
    "verl": (sums(lambda q, a: {"prompt": turns(q), "reward_model": {"ground_truth": a}}), SUMS, "numeric"),
    "sharegpt": (
        sums(lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}),
        SUMS,
        "numeric",
    ),
    "in an object": (json.dumps({"name": "sums", "examples": ROWS}, indent=1), SUMS, "numeric"),
    "by id": (json.dumps(dict(enumerate(ROWS))), SUMS, "numeric"),
    "body": (
        sums(lambda q, a: {"Question": "So?", "Body": q, "Answer": float(a)}),
        [(f"{q}\n\nSo?", a) for q, a in SUMS],
        "numeric",
    ),
    "squad": (
        sums(
            lambda q, a: {
                "context": q,
                "question": "So?",
                "answers": {"text": [f"x{a}"] * 2, "start": [0, 0]},
            }
        ),
        [(f"{q}\n\nSo?", f"x{a}") for q, a in SUMS],
        "text",
    ),
    "words after hashes": (
        sums(lambda q, a: {"prompt": q, "answer": f"Hm.\n#### x{a}"}),
        [(q, f"x{a}") for q, a in SUMS],
        "text",
    ),
    "units": (as_csv(rows=[("3 + 4?", "7 (eggs)"), ("9 * 200?", "1,800 square feet")]), SUMS, "numeric"),
    "no units": (as_csv(rows=NO_UNITS), NO_UNITS, "text"),
    "a mixed number": (as_csv(rows=[*SUMS, ("Half?", "3 1/2")]), [*SUMS, ("Half?", "7/2")], "numeric"),
    "fenced": (f"```csv\n{as_csv(rows=SUMS)}```\n", SUMS, "numeric"),
    "options in the question": (
        as_csv(rows=zip(INLINE, ("B) blue", "(C)"), strict=True)),
        BY_LETTER,
        "choice",
    ),
    "their texts": (as_csv(rows=zip(INLINE, ("blue", "tan"), strict=True)), BY_LETTER, "choice"),
    "options called answers": (
        lines(*({"question": q, "answers": TEXTS, "label": n} for q, n in (("Sea?", 1), ("Soil?", 0)))),
        [COLOURS[0], (COLOURS[1][0], "A")],
        "choice",
    ),
    "aliases called answers": (
        sums(lambda q, a: {"query": q, "answer": a, "answers": [a, "x"]}),
        SUMS,
        "numeric",
    ),
    "terms": (as_csv(("prompt", "a", "b", "answer"), [(q, 1, 2, a) for q, a in SUMS]), SUMS, "numeric"),
    "letters": (colours("b", "(C)", options=["A) red", "B) blue", "C) tan"]), COLOURS, "choice"),
    "option texts": (colours("blue", "tan", choices=TEXTS), COLOURS, "choice"),
    "from one": (colours(2, 3, choices=TEXTS), COLOURS, "choice"),
    "from zero": (colours(1, 0, choices=TEXTS), [COLOURS[0], (COLOURS[1][0], "A")], "choice"),
    "labelled": (colours("2", "3", choices={"text": TEXTS, "label": ["1", "2", "3"]}), COLOURS, "choice"),
    "option columns": (
        as_csv(("Question", *"ABCD", "Answer"), [("Sea?", *TEXTS, "", "B"), ("Soil?", *TEXTS, "", "C")]),
        COLOURS,
        "choice",
    ),
    "a stem": (
        lines(
            *(
                {"question": {"stem": stem, "choices": LABELLED}, "answerKey": key}
                for stem, key in (("Sea?", "B"), ("Soil?", "C"))
            )
        ),
        COLOURS,
        "choice",
    ),
    "an array in a cell": (
        as_csv(("question", "choices", "answer"), [("Sea?", ARRAY, "blue"), ("Soil?", ARRAY, "tan")]),
        COLOURS,
        "choice",
    ),
    "other right answers": (
        sums(lambda q, a: {"question": q, "answer": a, "answer1": a, "answer2": f"{a}.0"}),
        SUMS,
        "numeric",
    ),
    "a list in a cell": (
        as_csv(("question", "choices", "answer"), [("Sea?", TEXTS, "B"), ("Soil?", TEXTS, "C")]),
        COLOURS,
        "choice",
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_common_shape_needs_no_settings(tmp_path, shape):
    content, expected, reward = SHAPES[shape]
    built = build(tmp_path, content)
    assert pairs(built) == sorted(expected)
    assert [reward.name for reward in built.rewards] == [reward]
    assert built.trial[:3] == (reward, len(expected), []) and not built.cautions
    assert (built.trial.worded, built.trial.wrong) == ((len(expected),) * 2, (0, 2 * len(expected)))
    # As when `init` is given the run.toml that it wrote.
    assert vars(build(tmp_path, content, rewards=built.rewards).examples) == vars(built.examples)


def test_answers_that_worked_whole_stay_whole(tmp_path):
    formed = [("Wet?", "Answer: yes"), ("Dry?", "Answer: no")]
    assert pairs(build(tmp_path, as_csv(rows=formed))) == sorted(formed)
    solutions = [
        ("a", r"So \boxed{1}."),
        ("b", r"$\boxed{2}$ and $\boxed{3}$"),
        ("c", "We see that it is $4$."),
    ]
    built = build(tmp_path, as_csv(rows=solutions), rewards=[Reward(name="math")])
    assert pairs(built) == [("a", "1"), *solutions[1:]] and not built.trial.unpaid


def test_a_reward_for_numbers_gets_no_letters(tmp_path):
    built = build(tmp_path, colours(20, 30, choices=[10, 20, 30]), rewards=[Reward(name="numeric")])
    assert pairs(built) == [(f"{q}\n\nA. 10\nB. 20\nC. 30", a) for q, a in (("Sea?", "20"), ("Soil?", "30"))]


def test_the_other_fields_of_a_nested_question_are_named(tmp_path):
    built = build(
        tmp_path, sums(lambda q, a: {"q": {"text": q, "hint": "Add."}, "answer": a}), prompt="q.text"
    )
    assert list(built.account.unused) == ["q.hint"]


@pytest.mark.parametrize(
    "rendered",
    [
        "<|im_start|>system\nAdd.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\nSo ",
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nAdd.<|eot_id|><|start_header_id|>user"
        "<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nSo ",
        "<|system|>Add.<|end|><|user|>{}<|end|><|assistant|>So ",
        "<s>Add. [INST] {} [/INST] So ",
    ],
)
def test_a_prompt_with_chat_marks_becomes_messages_again(tmp_path, rendered):
    content = sums(lambda q, a: {"prompt": rendered.format(q), "answer": a})
    example = max(every(build(tmp_path, content)), key=lambda example: example.answer)
    turns = [tuple(message.values()) for message in example.conversation()]
    assert turns == [("system", "Add."), ("user", "3 + 4?"), ("assistant", "So")]
    assert pairs(build(tmp_path, content, chat=False))[0][0] == rendered.format("3 + 4?")


def test_the_trial_warns_of_a_reward_that_a_model_would_miss_or_fool(tmp_path):
    words = as_csv(rows=[("Sea?", "blue"), ("Soil?", "tan")])
    built = build(tmp_path, words, rewards=[Reward(name="exact")])
    assert built.trial.worded == (0, 2) and "seldom pays a right answer in a sentence" in built.cautions[0]
    built = build(
        tmp_path, as_csv(rows=[("a", 100), ("b", 101)]), rewards=[Reward(name="numeric", tolerance=0.5)]
    )
    assert built.trial.wrong == (2, 4) and "pays many wrong replies" in built.cautions[0]
    assert "a copy of the prompt" in build(tmp_path, as_csv(rows=[("Say 1", 1), ("Say 2", 2)])).cautions[0]


RATED = sums(lambda q, a: {"messages": turns(q, a), "label": True}) + "\n"
RATED += lines({"messages": turns("1 + 1?", "3"), "label": False})
STORIES = sums(lambda q, a: {"scene": q, "question": "So?", "answer": a})


@pytest.mark.parametrize(
    ("content", "cause", "setting", "expected"),
    [
        (
            colours(1, 2, choices=TEXTS),
            "counted from 0 or",
            'labels = { 0 = "A", 1 = "B", 2 = "C" }',
            COLOURS,
        ),
        (RATED, "preference data", "keep = { label = true }", SUMS),
        (
            sums(lambda q, a: {"prompt": q, "output": a, "label": 1}),
            "preference",
            "keep = { label = 1 }",
            SUMS,
        ),
        (
            sums(lambda q, a: {"question": q, "response": a, "correct": True}),
            "preference",
            "keep = { correct = true }",
            SUMS,
        ),
        (
            sums(lambda q, a: {"prompt": q, "chosen": a, "rejected": "0"}),
            "preference",
            'answer = "chosen"',
            SUMS,
        ),
        (
            STORIES,
            "may need 'scene'",
            r'template = "{scene}\n\n{question}"',
            [(f"{q}\n\nSo?", a) for q, a in SUMS],
        ),
        (
            sums(lambda q, a: {"query": q, "tools": [{"name": "add"}], "answer": a}),
            "line 1: the question may need 'tools'",
            r'template = "{tools}\n\n{query}"',
            [(f'{{"name": "add"}}\n\n{q}', a) for q, a in SUMS],
        ),
        (
            sums(lambda q, a: {"conversations": turns(q, a), "tools": "add"}),
            "may need 'tools'",
            r'template = "{tools}\n\n{conversations}"',
            [(f"add\n\n{q}", a) for q, a in SUMS],
        ),
        (
            sums(lambda q, a: {"problem": q, "solution": f"So.\n#### {a}", "answer": None}),
            "'answer' is empty",
            'answer = "solution"',
            SUMS,
        ),
        (as_csv(rows=[*SUMS, ("8 / 2?", "n/a")]), "line 4: the answer 'n/a'", "skip_bad_rows = true", SUMS),
        (as_csv(rows=[*SUMS, ("Total", 1807)]), "line 4: 'Total' sums", "skip_bad_rows = true", SUMS),
        (as_csv(rows=[("a", ""), *SUMS, ("b", 1, 2)]), "Bad rows: 2 of 4", "skip_bad_rows = true", SUMS),
        ('{"input": "cut\n' + lines(*ROWS), "line 1: the record is not valid", "skip_bad_rows = true", SUMS),
    ],
)
def test_a_refusal_gives_a_setting_that_works(tmp_path, content, cause, setting, expected):
    with pytest.raises(PulseError) as error:
        build(tmp_path, content)
    assert cause in str(error.value) and f"data.{setting}" in str(error.value)
    built = build(tmp_path, content, **tomllib.loads(setting))
    assert pairs(built) == sorted(expected)
    assert built.account.rows == len(expected) + len(built.account.bad) + built.account.left_out.total()


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        (sums(lambda q, a: {"prompt": q, "output": "Well, " * 20}), {}, "long texts"),
        (sums(lambda q, a: {"prompt": q, "output": f"{q[:-1]} = {a}, so she has {a}"}), {}, "long texts"),
        (sums(lambda q, a: {"prompt": q, "output": f"把两个数放在一起算得出结果是{a}个"}), {}, "long texts"),
        ("Was ist 2 mal 3?\t6\nUnd 4 mal 5?\t20\n", {}, "no header row; add a first line"),
        (sums(lambda q, a: {"prompt": q, "answer": {"sum": a, "terms": 2}}), {}, "only a custom reward"),
        (
            sums(lambda q, a: {"prompt": f"Make {a}.", "goal": {"sum": a, "terms": 2}}),
            {"answer": "goal.sum"},
            "repeating the prompt would be paid",
        ),
        (SHAPES["hashes"][0], {"rewards": [Reward(name="exact")]}, "exact reward pays only 0 of 2"),
        (colours("x", "y", choices=TEXTS), {}, "name none of the options"),
        (json.dumps({"train": ROWS, "dev": ROWS}), {}, "rows under 'train' and 'dev'"),
        (json.dumps({"train": ROWS}), {"split": "dev"}, "no list of rows called 'dev'"),
        (json.dumps(ROWS, indent=1).replace('"7"', "7'"), {"skip_bad_rows": True}, "not valid JSON"),
        (STORIES, {"template": "{scen}"}, "did you mean 'scene'?"),
        (STORIES, {"template": r"{scene} \text{unit}"}, "write {{unit}}"),
        (STORIES, {"template": "{scene}", "prompt": "question"}, "takes the place of data.prompt"),
        (
            as_csv(rows=SUMS),
            {"keep": {"answer": [7, 8]}, "answer": "answer"},
            "no row has '8' as its 'answer'",
        ),
        (as_csv(rows=SUMS), {"labels": {"7": "odd"}}, "line 3: data.labels lacks '1800'"),
    ],
)
def test_what_could_never_learn_is_refused(tmp_path, content, settings, expected):
    with pytest.raises(PulseError) as error:
        build(tmp_path, content, **settings)
    assert expected in str(error.value)


def test_a_template_a_filter_and_labels_apply_to_both_files(tmp_path):
    header = ("Text", "topic", "id")
    (tmp_path / "test.csv").write_text(as_csv(header, [("Hail", "sky", 1), ("Oak", "wood", 2)]))
    content = as_csv(header, [("Rain {id}", "sky", 3), ("Cod", "sea", 4), ("Elm", "wood", 5)])
    built = build(
        tmp_path,
        content,
        template=r"{text}? \boxed{} {{word}}",
        answer="topic",
        keep={"topic": ["sky", "sea"]},
        labels={"sky": "up", "sea": "down"},
        held_out=str(tmp_path / "test.csv"),
    )
    expected = [("Cod", "down"), ("Hail", "up"), ("Rain {id}", "up")]
    assert pairs(built) == [(text + r"? \boxed{} {word}", answer) for text, answer in expected]
    assert [example.answer for example in built.task.held_out()] == ["up"]
    assert (built.account.left_out.total(), list(built.account.unused)) == (2, ["id"])


def test_splits_inside_one_object(tmp_path):
    built = build(tmp_path, json.dumps({"dev": ROWS[1:], "train": ROWS[:1]}), "task.json", held_out="dev")
    assert [example.answer for example in every(built)] == ["1800", "7"]


def test_every_row_is_accounted_for_and_doubts_are_voiced(tmp_path):
    built = build(tmp_path, as_csv(rows=[(f"Is {n % 20} odd?", n % 2) for n in range(60)]))
    assert (len(built.examples.training), len(built.examples.held_out)) == (54, 2)
    assert +built.account.left_out == {"rows that repeat a held-out prompt": 4}
    assert "do not say that the answer is one of 0, 1" in built.cautions[0]
    mixed = [*SUMS, ("1 + 1?", "2"), ("2 + 2?", "four"), ("1 / 0?", "none")]
    assert "are numbers, but 2 are not" in build(tmp_path, as_csv(rows=mixed)).cautions[0]
    assert not build(tmp_path, as_csv(rows=SUMS)).cautions


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with (path := tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(513 << 20)
    monkeypatch.setattr(type(path), "read_bytes", None)
    with pytest.raises(PulseError, match="513 MiB, and the limit is 512"):
        tables.read_text(path, "utf-8")


@pytest.mark.parametrize(
    "name", ["rows.csv", "rows.jsonl", "array.json", "inner.json", "rows.parquet", "folder"]
)
def test_too_many_short_rows_are_refused_before_they_are_read(tmp_path, monkeypatch, name):
    import datasets

    rows, path, read = [{"prompt": f"{n}?", "answer": n} for n in range(20_000)], tmp_path / name, []
    texts = {
        "rows.csv": as_csv(rows=map(dict.values, rows)),
        "rows.jsonl": lines(*rows),
        "array.json": json.dumps(rows),
        "inner.json": json.dumps({"rows": rows}),
    }
    if name in texts:
        path.write_text(texts[name])
    else:
        getattr(datasets.Dataset.from_list(rows), "to_parquet" if path.suffix else "save_to_disk")(path)
    monkeypatch.setattr(building, "MAX_TASK_BYTES", 1 << 20)
    with pytest.raises(PulseError, match="holds over 1 MiB of examples"):
        building.build_task(str(path), fits=lambda example: not read.append(example))
    assert len(read) == 1000


def test_many_lines_or_a_filter_are_not_taken_for_too_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "MAX_TASK_BYTES", 1 << 20)
    rows = [(f"{n}?" + "\na" * 30 * (n > 1000), n) for n in range(3000)]
    assert build(tmp_path, as_csv(rows=rows) + ",\n" * 20_000).account.rows == 3000
    rows = [(f"{n}?", n, n < 1500) for n in range(12_000)]
    built = build(tmp_path, as_csv(("prompt", "answer", "easy"), rows), keep={"easy": True})
    assert len(every(built)) == 1500


def test_a_named_encoding_yields_to_a_byte_order_mark_alone(tmp_path):
    rows = [("Zoë?", "1"), ("Noël?", "2")]
    for saved, named in (("utf-32-le", "utf-32-le"), ("utf-8-sig", "cp1252"), ("utf-16-be", "utf-8")):
        assert pairs(build(tmp_path, as_csv(rows=rows).encode(saved), encoding=named)) == sorted(rows)
