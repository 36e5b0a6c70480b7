"""A released peer refuses a whole message for one field that it does not know, so each later field is marked."""

import json
from pathlib import Path

import pytest

from pulse_swarm.protocol.spec import CODEC
from pulse_swarm.protocol.wire import marks
from tests.released.schemas import fields, kinds

RELEASED = json.loads(Path(__file__).with_name("schemas.json").read_text())


@pytest.fixture(scope="module")
def ours():
    return kinds()


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_message_grows_only_by_marked_fields(ours, name):
    kind, then = ours[name], RELEASED[name]
    now, marked = fields(kind), dict(marks(kind))
    assert [field for field in now if field in then] == list(then), "a field is gone, or has moved"
    assert all(1 < since.codec <= CODEC for since in marked.values())
    for field, schema in now.items():
        since = marked.get(field)
        if field not in then:
            assert since and not since.when, f"write {name}.{field} as Annotated[..., Since({CODEC})]"
            assert "default" in schema, f"{name}.{field} needs a default that means what the release did"
        elif since:
            assert since.when, f"{name}.{field} was released; say with `when` which of its values are new"
            assert schema.get("default") == then[field].get("default")
            old = then[field].get("enum", [])
            assert [value for value in schema.get("enum", []) if not since.when(value)] == old
        else:
            assert schema == then[field], (
                f"mark the new values of {name}.{field} with Since({CODEC}, when=...)"
            )
