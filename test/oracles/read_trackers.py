"""Prints as JSON what a tracker holds: `tensorboard FOLDER` or `wandb FOLDER`."""

import json
import struct
import sys
from pathlib import Path

BLOCK_BYTES = 32768
HEADER_BYTES = 7
FULL, LAST = 1, 4


def tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(folder).Reload()
    scalars = {tag: [[event.step, event.value] for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return {"scalars": scalars, "args": events.Tensors("args/text_summary")[-1].tensor_proto.string_val[0].decode()}


def wandb_records(path):
    """The client keeps its protobuf records in LevelDB's log format, and has no reader for it in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, record = path.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        record += data[offset + HEADER_BYTES :][:length]
        offset += HEADER_BYTES + length
        if -offset % BLOCK_BYTES < HEADER_BYTES:
            offset += -offset % BLOCK_BYTES
        if kind in (FULL, LAST):
            yield Record.FromString(record)
            record = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_attempt(path):
    attempt = {"config": {}, "rows": []}
    for record in wandb_records(path):
        kind = record.WhichOneof("record_type")
        if kind == "run":
            run = record.run
            attempt["run"] = {"id": run.run_id, "project": run.project, "entity": run.entity, "name": run.display_name}
        elif kind == "config":
            attempt["config"].update(values_of(record.config.update))
        elif kind == "exit":
            attempt["exit_code"] = record.exit.exit_code
        elif kind == "history":
            row = values_of(record.history.item)
            if "completions.path" in row:
                row["table"] = json.loads((path.parent / "files" / row["completions.path"]).read_text())
            attempt["rows"].append(row)
    return attempt


def wandb(folder):
    return [wandb_attempt(path) for path in sorted(Path(folder).glob("offline-run-*/*.wandb"))]


print(json.dumps({"tensorboard": tensorboard, "wandb": wandb}[sys.argv[1]](sys.argv[2])))
