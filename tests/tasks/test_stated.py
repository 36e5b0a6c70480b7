"""The answer that a reply states is the one that is scored, however it is worded."""

import random
from collections import Counter

import pytest

from pulse_swarm.tasks.rewards.checks import CHECKS


def paid(name, answer, replies, prompt=""):
    check = CHECKS[name]({"pattern": "", "tolerance": 0})
    return [reply for reply in replies if check(reply, answer, prompt)]


NUMBERS = [
    (
        "3.5",
        ["It is 3 1/2", r"\boxed{3 1/2}", "3½ cups", "It is 3 and 1/2.", r"$3\frac{1}{2}$"],
        ["It is 1/2"],
    ),
    ("0.5", ["It is ½"], ["It is 3 1/2", r"\boxed{3 1/2}"]),
    ("-3.5", ["It is -3 1/2"], ["It is 3 1/2"]),
    (
        "5",
        [
            r"I get \boxed{3}. Wait, that is wrong. It is \boxed{5}",
            r"First part \boxed{3}, and so the total is \boxed{5}",
            r"\boxed{5}. It is in \boxed{} as asked.",
            r"\boxed{5} \boxed{5}",
            r"\boxed{x = 5}",
            r"\boxed{2 + 3 = 5}",
            r"\boxed{5 eggs}",
            r"\boxed{5 \text{ km/h}}",
            r"\boxed{\$5.00}",
            "The answer is 5!",
            "The answer is 5 because 10 / 2 leaves 0.",
            "The answer is 5, not 7.",
            "**Final Answer:** 5\n\nWe used 2 steps.",
            "Answer: 16 eggs are laid. She eats 11, which leaves 5.",
            "Answer: 2 + 1 = 3. Adding 2 gives 5.",
            "To answer this, take 3 and add 2. The total is 5.",
            "<answer>5</answer> after 2 tries",
            "<answer>She has 2 and 3, so 5</answer>",
            "#### Step 1\nAdd 2 and 3 to get 5.",
            "2 + 3 = <<2+3=5>>5\n#### 5\n\nQuestion: and 9?",
        ],
        [
            r"\boxed{12 - 5}",
            r"\boxed{5!}",
            r"\boxed{3, 5}",
            r"\boxed{3} or \boxed{5}",
            r"\boxed{5x}",
            r"\boxed{5\theta}",
            r"\boxed{x^5}",
            r"\boxed{x > 5}",
            r"\boxed{4√5}",
            r"\boxed{5\sqrt(2)}",
            r"$5\sqrt(2)$",
            r"\boxed{five} for 5",
            r"It is 5, so \boxed{6}",
            "The answer is 3 or 5.",
            "The answer is 7, not 5.",
            "So we have 12 - 5",
            "",
        ],
    ),
    ("1200", [r"\boxed{1 200}", r"\boxed{1{,}200}", "She pays $5 and then $1,200."], [r"\boxed{1, 200}"]),
]


@pytest.mark.parametrize("name", ["numeric", "math"])
@pytest.mark.parametrize(("answer", "right", "wrong"), NUMBERS, ids=[case[0] for case in NUMBERS])
def test_numbers(name, answer, right, wrong):
    assert paid(name, answer, right + wrong) == right


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        *(
            (
                parts,
                [r"\boxed{3, 8}", r"It is \boxed{3} wide, while its length is \boxed{8}", "$3$ and $8$"],
                [r"\boxed{8}", r"\boxed{3}", r"\boxed{3}, \boxed{4}", r"\boxed{1}, \boxed{3}, \boxed{8}"],
            )
            for parts in ("$3$ m wide, $8$ m long", "$3$;$8$", r"So $\boxed{3}$, or else $\boxed{8}$.")
        ),
        (
            r"2\sqrt{3}",
            [r"The answer is 2\sqrt{3}.", r"So $x = \sqrt{12}$ here.", "2√3", "Answer:\n$$\n2\\sqrt3\n$$"],
            ["The answer is 2", r"\boxed{3}"],
        ),
        (r"\left( 3, \frac{\pi}{2} \right)", [r"\boxed{(3, \pi/2)}"], [r"\boxed{(\pi/2, 3)}"]),
        (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}", r"\boxed{Evelyn}"], [r"\boxed{Carla}"]),
        (r"90^\circ", [r"\boxed{90}", "It is 90 degrees."], [r"\boxed{9}"]),
    ],
)
def test_formulas(answer, right, wrong):
    assert paid("math", answer, right + wrong) == right


PENS = "Which?\n\n" + "\n".join(f"{letter}. pen {n}" for n, letter in enumerate("ABCDEFGHIJ"))
LETTERS = {
    "B": [
        *("B", "b", "(b)", "B.", " B. pen 1", "**B**", "B) 1", "Option B", "答案是B", "pen 1"),
        *("'B'", '{"why": "A is long", "answer": "B"}', "The answer is b) pen 1"),
        r"\boxed{\textbf{(B)}}",
        r"\boxed{\mathrm{B}}",
        "\\boxed{B}\nOption D is wrong.",
        "The correct choice is B.",
        "Let me see.\n\n**B**",
        "Let me see.\n\nB. pen 1",
        "The answer is B. Option A is too short.",
        "The answer is A. No, wait: the answer is B",
        "The answer is B, not C",
        "The answer is pen 1.",
        "Answer: I think it is B",
        "Answer:\nB",
        "A sea is wet, so the answer is (B).",
        "A. too short\nB. fits\nC. too long\n\nB",
        "A is wrong. Option B is correct.",
        "I would choose B, since C is long.",
        "I think it's B",
    ],
    "A": ["The answer is A because it is short.", "Answer: A"],
    "I": ["Answer: I", "I. pen 8"],
    None: [
        *("", "A or B", "Answer: A or B or C", r"\boxed{A, B, C}", r"\boxed{A} \boxed{B}", "A) 0 B) 1 C) 2"),
        *("A) pen 0\nB) pen 1\nC) pen 2", "Answer:\nA. pen 0\nB. pen 1", "A\nB", "Answer: I don't know"),
        *(
            "The answer is not B",
            "A pen is blue.",
            "I cannot say.",
            "The answer is A pen",
            "It is A or it is B",
        ),
    ],
}


@pytest.mark.parametrize("letter", "ABCDI")
def test_letters(letter):
    replies = [reply for replies in LETTERS.values() for reply in replies]
    assert paid("choice", letter, replies, PENS) == LETTERS.get(letter, [])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "Yes",
            [
                "Yes.",
                "yes",
                "The answer is Yes",
                "**Yes**, ice is colder.",
                "Yes, it is.",
                r"\boxed{\text{yes}}",
            ],
            ["No", "Yes or No", "Yesterday", "No, yes", "Not yes", "Yes, no or maybe", "Yes. Answer: no", ""],
        ),
        (
            "the Eiffel Tower",
            [
                '"Eiffel tower"',
                "It is the Eiffel Tower. It is tall.",
                "Hm. It is iron. So it is the Eiffel Tower.",
            ],
            [
                "It is not the Eiffel Tower.",
                "Big Ben. It is the Eiffel Tower.",
                "Eiffel",
                "The Eiffel Tower Hotel",
            ],
        ),
        ("Washington, D.C.", ["The capital is Washington, D.C.", "washington, d.c"], ["Washington"]),
        (
            "ant, bee",
            ["Ant, bee.", "They are ant, bee. That is all."],
            ["ant, bee, cat", "ant", "ant, bee, a cat"],
        ),
        (
            "ant",
            ["Ant, as it is small."],
            ["ant, bee", "ant, bee, cat", "ant, bee and cat", "ant, bee.\nYes"],
        ),
        ("1200", ["So she has 1,200 eggs."], ["12000"]),
        ("007", ["007"], ["7"]),
        ("card_arrival", ["card_arrival", "Answer: `card_arrival`"], ["card_arrival_late"]),
        (") ]", [") ]", "Answer: ) ]"], [")", ""]),
    ],
)
def test_short_texts(answer, right, wrong):
    assert paid("text", answer, right + wrong) == right


@pytest.mark.parametrize("name", ["text", "numeric", "math", "choice"])
def test_no_way_of_hedging_is_paid_for_two_answers(name):
    answers = {"text": ("red", "blue", "green"), "choice": "ABC"}.get(name, ("3", "8", "11"))
    forms = ("{}", "It is {}", "The answer is {}", "**{}**", "${}$", "({})", r"\boxed{{{}}}", "So it's {}")
    joints = (" ", ", ", ". ", "; ", ": ", "! ", " - ", " (", "\n", " or ", " because ", " since ", " is ")
    check, rng = CHECKS[name]({"pattern": "", "tolerance": 0}), random.Random(0)
    counts = Counter()
    for _ in range(100 if name == "math" else 2000):
        parts = [rng.choice(forms).format(answer) + rng.choice(joints) for answer in rng.sample(answers, 3)]
        reply = "".join(parts[: rng.randint(2, 3)]).rstrip(" (-")
        counts[count := sum(bool(check(reply, answer, PENS)) for answer in answers)] += 1
        assert count <= 1, reply
    assert counts[1]


def test_a_number_in_bold_or_in_json_is_the_answer_and_the_end_of_a_list_is_not():
    right = [
        "She earns **$18** for 9 eggs.\nEnjoy!",
        "It is **9** eggs.\nSo 18.",
        "**3.** It is 18",
        '{"answer": 18, "n": 2}',
    ]
    assert paid("numeric", "18", [*right, "16, 17, 18", "17-18", "3x18", "It is **9**, not 18"]) == right


def test_a_text_may_be_framed_by_a_label_or_by_the_words_of_the_question():
    right = [
        "Paris is the capital of France.",
        "Sure! It is Paris.",
        "**Capital:** Paris",
        '{"answer": "Paris"}',
    ]
    wrong = ["Paris is not the capital of France.", "Lyon is the capital of France, not Paris", "Paris: Lyon"]
    assert paid("text", "Paris", right + wrong, "What is the capital of France?") == right


def test_letter_case_counts_where_the_prompt_is_about_it():
    assert paid("text", "HELLO", ["hello", "It is HELLO."], "Write hello in uppercase.") == ["It is HELLO."]
    assert paid("text", "Marx", ["marx"], "Who wrote on capitalism?") == ["marx"]
