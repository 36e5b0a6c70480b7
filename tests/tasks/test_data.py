import csv
import io
import json
from itertools import islice

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data.building import build_task
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.task_file import Examples

ROWS = [
    ("What is 2 + 2?", "4"),
    ('Zoë says "half"; of 5,\nplease.', "2.5"),
    ("Ten below zero", "-10"),
    ("A dozen hundreds", "1200"),
]
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in ROWS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def as_csv(header=("prompt", "answer"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def build(folder, content, name="task.csv", rewards=(), **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return build_task(str(folder / name), DataSettings(**settings), rewards)


def every(built):
    return built.task.held_out() + list(islice(built.task.examples(0), len(built.examples.training)))


def pairs(built):
    return sorted((example.messages[-1]["content"], example.answer) for example in every(built))


SAVED_AS = {
    "plain.csv": as_csv(),
    "excel.csv": as_csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": as_csv().replace("\n", "\r"),
    "semicolons.csv": as_csv(delimiter=";"),
    "hint.csv": "sep=;\n" + as_csv(delimiter=";"),
    "unicode.txt": as_csv(delimiter="\t").encode("utf-16"),
    "unmarked.tsv": as_csv(delimiter="\t").encode("utf-16-le"),
    "headers.csv": as_csv((" Question ", "ANSWER")),
    "blank-rows.csv": as_csv(rows=[(), *ROWS[:2], ("", ""), (" ",), *ROWS[2:], ()]),
    "title.csv": "Sums, week 3\n\n" + as_csv(),
    "joined.csv": as_csv(rows=ROWS[:2]) + "\ufeff" + as_csv(rows=ROWS[2:]),
    "pandas.csv": as_csv(("", "answer", "prompt", ""), [(i, a, p, "") for i, (p, a) in enumerate(ROWS)]),
    "typed.csv": as_csv().replace("1200", '"$1,200"').replace("-10", "\N{MINUS SIGN}10 "),
    "accents-apart.csv": as_csv().replace("ë", "e\u0308"),
    "plain.jsonl": JSONL,
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "numbers.jsonl": "".join(json.dumps({"Prompt": p, "Answer": float(a)}) for p, a in ROWS),
    "array.json": json.dumps(RECORDS, indent=2),
    "no-suffix": JSONL,
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them_give_the_same_task(tmp_path, name):
    built = build(tmp_path, SAVED_AS[name], name)
    assert pairs(built) == sorted(ROWS)
    assert [reward.name for reward in built.rewards] == ["numeric"]


def test_options_settle_what_a_file_leaves_open(tmp_path):
    german = as_csv(delimiter=";").replace("2.5", "2,5").replace("1200", "1.200").encode("cp1252")
    assert pairs(build(tmp_path, german, encoding="cp1252", decimal=",")) == sorted(ROWS)


TEN = "".join(f"Say {number},{number}\n" for number in range(10))


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        ("", {}, "has no rows"),
        ("prompt,answer\n", {}, "has no rows"),
        ("prompt,answer\na,1\n", {}, "is held out"),
        ("text,answer\na,1\n", {}, "line 2: no prompt column among 'text', 'answer'"),
        ("prompt,result\na,1\n", {}, "line 2: no answer column among"),
        (as_csv(), {"answer": "anwser"}, "did you mean 'answer'?"),
        ("prompt,answer,answer\n", {}, "line 1: two columns"),
        ("prompt,answer\na,1\nb, c,2\n", {}, "line 3: 3 cells under 2 headings"),
        ('prompt,answer\n"a\nb",1\n"c,2\nd,3\n', {}, "line 4: a quote is out of place"),
        ("prompt,answer\na,1\n\n,2\n", {}, "line 4: 'prompt' is empty"),
        ("prompt,answer\na,1\nb\n", {}, "line 3: 'answer' is empty"),
        (f"prompt,answer\n{TEN}b,#N/A\n", {}, "line 12: the answer '#N/A' is not a number"),
        ("prompt;answer\na;1\nb;1,200\n", {}, "line 3: '1,200' can be read in two ways"),
        ('prompt,answer\na,1\nb,"2,5"\n', {}, 'set data.decimal = ","'),
        (as_csv().encode("cp1252"), {}, "line 3: not utf-8 text"),
        (b"PK\x03\x04\x14\x00\x08\xb5", {}, "workbook"),
        (b"PAR1 and no more", {"name": "task.parquet"}, "not a whole Parquet file"),
        (JSONL + '{"prompt": "a",\n', {}, "line 5: the record is not valid JSON"),
        (JSONL + "[1]\n", {}, "line 5: not a JSON object"),
        (JSONL + '{"prompt": "a", "answer": [1, 2]}', {}, "line 5: the answer [1, 2] is not text"),
        (JSONL + '{"prompt": "\\ud83d", "answer": 1}', {}, "line 5: the prompt holds half of a character"),
        ('{"messages": [{"from": "tool", "value": "a"}]}', {}, "is not a message"),
        (JSONL, {"answer_pattern": "#### (.*)"}, "line 1: data.answer_pattern is not in '4'"),
        (JSONL, {"answer_pattern": "("}, "not a regular expression"),
        (JSONL, {"system": "Be brief.", "chat": False}, "need a chat template"),
        (JSONL, {"held_out": "absent.jsonl"}, "check data.held_out"),
        (JSONL, {"subset": "main"}, "data.subset is for a dataset task"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, content, settings, expected):
    with pytest.raises(PulseError) as error:
        build(tmp_path, content, **settings)
    assert expected in str(error.value) and "\n" not in str(error.value)


def test_chat_messages_and_what_is_added_to_them(tmp_path):
    system, question = {"role": "system", "content": "Own."}, {"role": "user", "content": "Why?"}
    parts = {"role": "User", "content": [{"type": "text", "text": "How?"}]}
    chats = [
        [system, question, {"role": "assistant", "content": "So."}],
        [parts, {"role": "assistant", "content": "Thus."}],
    ]
    for content in (
        "\n".join(json.dumps({"messages": chat}) for chat in chats),
        as_csv(["messages"], [[json.dumps(chats[0])], [repr(chats[1])]]),
    ):
        built = build(tmp_path, content, system="Given.", instruction="Be brief.", prefill="Well")
        assert {e.answer: [tuple(m.values()) for m in e.conversation()] for e in every(built)} == {
            "So.": [("system", "Own."), ("user", "Why?\n\nBe brief."), ("assistant", "Well")],
            "Thus.": [("system", "Given."), ("user", "How?\n\nBe brief."), ("assistant", "Well")],
        }


def test_named_and_nested_columns(tmp_path):
    rows = [{"Ask Me": p, "prompt": "no", "gold": {"text": f"Think.\n#### {a}"}} for p, a in ROWS]
    built = build(
        tmp_path, json.dumps(rows), prompt="ask_me", answer="gold.text", answer_pattern=r"#### (.+)"
    )
    assert pairs(built) == sorted(ROWS)
    assert not any(example.columns for example in every(built))


def test_no_held_out_prompt_is_trained_on_whatever_the_order_of_rows(tmp_path):
    rows = [(f"Say {number % 50}", number % 50) for number in range(100)]
    built, backwards = (build(tmp_path, as_csv(rows=order)) for order in (rows, rows[::-1]))
    assert built.task.held_out() == backwards.task.held_out()
    held_out = {example.answer for example in built.task.held_out()}
    epoch = [example.answer for example in islice(built.task.examples(1), 90)]
    assert len(held_out) == 5
    assert sorted(epoch) == sorted(str(answer) for _, answer in rows if str(answer) not in held_out)
    assert epoch != [example.answer for example in islice(built.task.examples(2), 90)]

    (tmp_path / "test.jsonl").write_text('{"prompt": "Say 7", "answer": 7}\n{"prompt": "New", "answer": 0}')
    built = build(tmp_path, as_csv(rows=rows), held_out=str(tmp_path / "test.jsonl"))
    assert (len(built.examples.held_out), len(built.examples.training)) == (2, 98)
    assert +built.account.left_out == {"training prompts that are also held out": 2}


def test_parquet_files_and_dataset_folders(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(RECORDS[:3]), test=datasets.Dataset.from_list(RECORDS[3:])
    )
    splits.save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / "repository" / "data" / f"{name}-00000-of-00001.parquet")
    for folder in ("saved", "repository"):
        built = build_task(str(tmp_path / folder), DataSettings(held_out="test"))
        assert pairs(built) == sorted(ROWS) and built.task.held_out()[0].answer == "1200"
    assert pairs(build_task(str(tmp_path / "repository/data/train-00000-of-00001.parquet"))) == sorted(
        ROWS[:3]
    )
    with pytest.raises(PulseError, match="no split 'dev'; choose from train, test"):
        build_task(str(tmp_path / "saved"), DataSettings(held_out="dev"))
    with pytest.raises(PulseError, match="cannot load the dataset"):
        build_task(str(tmp_path / "repository"), DataSettings(subset="other"))


GOLDEN = (
    b'{"format": "pulse-swarm task", "version": 1, "held_out": 1}\n'
    b'{"messages":[{"role":"user","content":"b"}],"answer":"y","prefill":"","columns":{},"chat":true}\n'
    b'{"messages":[{"role":"user","content":"a"}],"answer":"x","prefill":"","columns":{},"chat":true}\n'
)


def test_the_task_file_is_kept_for_good_and_read_with_care(tmp_path):
    (tmp_path / "test.csv").write_text("prompt,answer\nb,y")
    built = build(
        tmp_path, "prompt,answer\na,x", rewards=[Reward(name="exact")], held_out=str(tmp_path / "test.csv")
    )
    built.examples.write(file := io.BytesIO())
    assert file.getvalue() == GOLDEN
    (path := tmp_path / "file").write_bytes(GOLDEN)
    assert vars(Examples.read(path)) == vars(built.examples)
    for old, new, expected in [
        (b'"version": 1', b'"version": 2', "upgrade"),
        (b'"held_out": 1', b'"held_out": 2', "malformed"),
        (b'"held_out": 1', b'"held_out": 1.5', "malformed"),
        (b'"user"', b'"tool"', "malformed"),
        (GOLDEN, b"", "malformed"),
    ]:
        path.write_bytes(GOLDEN.replace(old, new))
        with pytest.raises(PulseError, match=expected):
            Examples.read(path)


def test_narrow_floats_read_as_they_were_written(tmp_path):
    import datasets
    import pyarrow.parquet

    table = pyarrow.table({"prompt": ["a", "b"], "answer": pyarrow.array([0.1, 19.99], pyarrow.float32())})
    pyarrow.parquet.write_table(table, tmp_path / "task.parquet")
    datasets.Dataset(table).save_to_disk(tmp_path / "dataset")
    for name in ("task.parquet", "dataset"):
        assert pairs(build_task(str(tmp_path / name))) == [("a", "0.1"), ("b", "19.99")]


def test_an_instruction_column_is_joined_with_its_input(tmp_path):
    text = as_csv(("instruction", "input", "output"), [("Add", "2 3", "5"), ("Say 7", "", "7")])
    assert pairs(build(tmp_path, text)) == [("Add\n\n2 3", "5"), ("Say 7", "7")]


def test_a_decimal_mark_applies_to_text_only_and_is_never_guessed(tmp_path):
    text = '{"prompt": "a", "answer": 1.125}\n{"prompt": "b", "answer": "1,125"}'
    assert pairs(build(tmp_path, text, "task.jsonl", decimal=",")) == [("a", "1.125"), ("b", "1.125")]
    with pytest.raises(PulseError, match=r"line 2.*two ways"):
        build(tmp_path, "prompt\tanswer\na\t1,125\nb\t2\n", "task.tsv")


def test_letter_case_counts_where_it_is_all_that_the_task_changes(tmp_path):
    built = build(tmp_path, as_csv(rows=[(word, word.upper()) for word in ("ant", "bee", "cat", "dog")]))
    example = every(built)[0]
    assert [built.task.reward(example, text) for text in (example.answer, example.answer.lower())] == [1, 0]
    built = build(tmp_path, as_csv(rows=[("An ant", "INSECT"), ("A cat", "PET")]), system="Use uppercase.")
    example = every(built)[0]
    assert [built.task.reward(example, text) for text in (example.answer, example.answer.lower())] == [1, 0]
