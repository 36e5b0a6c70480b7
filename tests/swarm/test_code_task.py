"""A run on code, and a change of task that needs a package which the trainer lacks."""

import functools
import json

from tests.swarm.test_tasks import add_to_path
from tests.tasks.plugin import install_rewards


def test_a_run_checks_programs_and_waits_for_a_package_that_an_amendment_needs(cluster, tmp_path):
    # The tiny model writes no Python, so the prefill is the program, and right for half of the prompts.
    rows = [{"prompt": f"Give {n}.", "test": f"assert f() == {n % 2}", "bonus": 3} for n in range(10)]
    (tmp_path / "code.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"prefill": "```python\ndef f(): return 1\n```\n"}
    cluster.init(task="code.jsonl", max_new_tokens=2, data=data, inner_steps=1, prompts_per_step=9)
    cluster.bootstrap()
    line = ("invite", cluster.run, "--line", "uvx", "--repository", "https://example.org/s@v1")
    assert "'pulse-swarm[code] @ git+" in cluster.command(*line)
    later = functools.partial(add_to_path, tmp_path / "later" / "site")
    (tmp_path / "later" / "site").mkdir(parents=True)
    trainer = cluster.add("train", "trainer", prepare=[later])
    cluster.until(lambda: trainer.events("trained"))
    assert 0 < trainer.events("trained")[0]["reward"] < 1

    (tmp_path / "next.toml").write_text("task = 'code.jsonl'\n[[rewards]]\nname = 'bonus'\n")
    installed = functools.partial(add_to_path, install_rewards(tmp_path))
    amend = cluster.spawn("amend", cluster.run, "--config", tmp_path / "next.toml", prepare=[installed])
    assert amend.wait() == 0 and "the new task needs the reward bonus" in amend.log
    cluster.until(lambda: "install the package some-rewards 1.0" in trainer.log)
    install_rewards(tmp_path / "later")
    cluster.until(lambda: trainer.events("trained")[-1]["reward"] == 3)
