"""Writes test/fixtures/ocr/math.jsonl: the olmocr package's verdicts on the math tests of its sample data.

Usage: make_ocr_math.py SAMPLE_FOLDER CHROMIUM
Needs: pip install --no-deps olmocr==0.4.27, and beautifulsoup4 fuzzysearch lxml numpy playwright rapidfuzz tqdm.
Without lxml, olmocr compares whole MathML strings, LaTeX included, and says so only in its output.
"""

import json
import os
import sys
import tempfile
from functools import partialmethod
from pathlib import Path

from make_ocr_fuzzy import FIXTURES, write_lines
from playwright.sync_api import BrowserType


def verdicts(folder):
    from olmocr.bench.tests import load_single_test

    records = [json.loads(line) for line in (folder / "dataset.jsonl").read_text().splitlines() if line.strip()]
    for system in ["olmocr_pipeline", "marker"]:
        for test in (load_single_test(record) for record in records if record["type"] == "math"):
            output = folder / system / f"{test.pdf.removesuffix('.pdf')}_pg{test.page}_repeat1.md"
            yield {"system": system, "id": test.id, "passed": test.run(output.read_text())[0]}


if __name__ == "__main__":
    BrowserType.launch = partialmethod(BrowserType.launch, executable_path=sys.argv[2])
    with tempfile.TemporaryDirectory() as home:
        # olmocr keeps renders under the home folder from its import on, and old ones must not answer.
        os.environ["HOME"] = home
        write_lines(FIXTURES / "math.jsonl", list(verdicts(Path(sys.argv[1]))))
