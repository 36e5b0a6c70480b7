import pytest

from pulse_peers.organiser.config import load_config, render
from pulse_peers.organiser.task_change import NewSettings
from pulse_swarm.errors import PulseError


@pytest.fixture
def read(tmp_path):
    founded = tmp_path / "run.toml"
    founded.write_text(render(load_config(None, {"lr": 5e-6})))

    def read(text):
        (tmp_path / "next.toml").write_text(text.replace("COPY", founded.read_text()))
        return NewSettings.read(tmp_path / "next.toml", founded, None)

    return read


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "changes nothing"),
        ("lr = 1e-5\ngroup_size = 4", "use `amend --lr`"),
        ("temperature = 0.5", "cannot change temperature"),
        ("group_size = 1", "group_size cannot be 1"),
        ("groupsize = 4", "did you mean group_size"),
        ('[data]\nprefill = "A"', "but no task"),
        ('task = "external"', "your own loop"),
        ('task = "missing.csv"', "missing.csv"),
    ],
)
def test_a_bad_change_is_refused_before_the_run_is_joined(read, text, complaint):
    with pytest.raises(PulseError, match=complaint):
        read(text)


def test_a_copy_of_the_runs_own_config_will_do(read):
    assert read("COPY").config.lr == 5e-6
    assert read('[[rewards]]\nname = "numeric"').given == {"rewards"}
