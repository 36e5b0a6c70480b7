"""What a home and its log do on meeting someone else's files, or a later release's."""

import sqlite3
from contextlib import closing

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import CODEC
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home
from tests.protocol.parts import make_run
from tests.storage.test_history import fill


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "name", ["scratch/notes.txt", "model/config.json", "payloads/a", "lock", "spec/a.rb", "votes"]
)
def test_a_foreign_folder_with_one_of_our_names_is_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("the user's")
    before = contents(tmp_path)
    with pytest.raises(PulseError, match=f"replace its {name.split('/')[0]};"), Home(tmp_path).locked():
        pass
    assert contents(tmp_path) == before


def test_a_folder_with_other_files_becomes_a_home_and_stays_one_without_its_marker(tmp_path):
    (tmp_path / "join.txt").write_text("a code")
    (tmp_path / "payloads").mkdir()
    home, marker = Home(tmp_path), tmp_path / "pulse-swarm-home"
    with home.locked():
        home.save("spec", make_run(codec=2).signed)
    marker.unlink()
    with home.locked():
        assert (marker.read_text(), (tmp_path / "join.txt").read_text()) == (f"{CODEC}\n", "a code")


def test_opening_an_older_home_shuts_out_the_releases_that_could_spoil_it(tmp_path):
    (marker := tmp_path / "pulse-swarm-home").write_text("1\n")
    with Home(tmp_path).locked():
        assert marker.read_text() == f"{CODEC}\n"


@pytest.fixture
def log(tmp_path):
    with closing(History(tmp_path / "log.sqlite", make_run())) as history:
        fill(history)
        history.vouch()
    return tmp_path / "log.sqlite"


def edit(log, table, row, change):
    with closing(sqlite3.connect(log, isolation_level=None)) as db:
        (data,) = db.execute(f"SELECT data FROM {table} WHERE rowid = ?", (row,)).fetchone()
        db.execute(f"UPDATE {table} SET data = ? WHERE rowid = ?", (change(data), row))


def test_the_home_of_a_later_release_is_refused_and_left_as_it_is(log):
    home = Home(log.parent)
    (home.path / "pulse-swarm-home").write_text(f"{CODEC + 1}\n")
    before = contents(home.path)
    with pytest.raises(PulseError, match="upgrade"):
        home.run()
    with pytest.raises(PulseError, match="upgrade"), home.locked():
        pass
    assert contents(home.path) == before


@pytest.mark.parametrize("name", [b"entries", b"ballot", b"commit", b"size", b"signatures"])
def test_a_flipped_bit_in_a_fields_name_is_still_damage(log, name):
    edit(log, "certificates", 7, lambda data: data.replace(name, name[:-1] + bytes([name[-1] ^ 1]), 1))
    with closing(History(log, make_run())) as history:
        assert (history.chain.round, history.intact) == (6, False)


@pytest.mark.parametrize("options", ["mode=ro&vfs=unix-none", "mode=rw&nolock=1"])
def test_a_log_that_cannot_be_opened_is_not_taken_for_damaged(log, monkeypatch, options):
    connect, before = sqlite3.connect, contents(log.parent)
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, **more: connect(f"file:{path}?{options}", uri=True, **more)
    )
    with pytest.raises(OSError, match="cannot open"):
        History(log, make_run())
    assert contents(log.parent) == before
