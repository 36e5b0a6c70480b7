"""Task files for tiny models."""

import json
import random
from itertools import islice

from pulse_swarm.tasks.task import load_task


def products(count):
    """Rows of a task: distinct products of two-digit numbers that have four digits."""
    pairs = [(a, b) for a in range(32, 100) for b in range(32, 100)]
    return [{"question": f"{a}*{b}", "answer": a * b} for a, b in random.Random(0).sample(pairs, count)]


def comparisons(count):
    """Rows of the smaller-number task."""
    examples = islice(load_task("smaller-number").examples(0), count)
    return [{"question": example.messages[0]["content"], "answer": example.answer} for example in examples]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
