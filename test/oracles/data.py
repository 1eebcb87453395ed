"""Writes test/fixtures/data: the same rows as Parquet, with each common codec."""

import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FIXTURES = Path(__file__).parent.parent / "fixtures" / "data"


def row(index):
    messages = [{"role": "user", "content": f"café {index}"}]
    if index == 1:
        messages.insert(0, {"role": "system", "content": "Be brief.", "name": "rules"})
    return {
        "prompt": messages,
        "answer": [7, 2**53 + 1, None, -(2**63), 0][index],
        "tests": {"inputs": [index, 2**40]},
        "image": bytes([0xFF, 0xD8, index]),
        "day": datetime.date(2024, 2, 1 + index),
    }


if __name__ == "__main__":
    FIXTURES.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist([row(index) for index in range(5)])
    for codec in ["snappy", "gzip", "zstd"]:
        pq.write_table(table, FIXTURES / f"{codec}.parquet", compression=codec, row_group_size=3, store_schema=False)
