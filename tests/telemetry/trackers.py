"""Reading back what `--report-to` wrote, with each tool's own code. Both give {name: {round: value}}."""

import json
from collections import defaultdict


def from_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (file,) = folder.rglob("events.*")
    events = EventAccumulator(str(file), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]
    }


def from_wandb(folder):
    """The file is a LevelDB log of wandb's records, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, place, record, found = file.read_bytes(), 7, b"", defaultdict(dict)
    while (place := place + (-place % 32768 if -place % 32768 < 7 else 0)) < len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record, place = record + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            items, record = Record.FromString(record).history.item, b""
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            for name, value in row.items():
                found[name][row["round"]] = value
    return found
