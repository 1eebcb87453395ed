"""Writes test/fixtures/ocr/cases.jsonl: olmOCR's verdicts on made-up tests, tables and front matter.

Usage: make_ocr_cases.py [CASES_OF_EACH_KIND [FILE]]
Needs github.com/allenai/olmocr at commit f7cfe4c on PYTHONPATH, because release 0.4.27 lacks the format and footnote
tests and has other table rules. Its imports need what make_ocr_math.py lists, and PyYAML.
"""

import logging
import random
import sys
from dataclasses import asdict
from pathlib import Path

from make_ocr_fuzzy import FIXTURES, write_lines
from olmocr.bench.table_parsing import parse_html_tables
from olmocr.bench.tests import load_single_test
from olmocr.prompts import PageResponse
from olmocr.train.front_matter import FrontMatterParser

rng = random.Random(0)
pick = rng.choice

WORDS = ["alpha", "Beta", "gamma ray", "delta", "ΟΔΟΣ", "café", "cafe\u0301", "𝑥𝑦", "it’s", "it's", "1–2", "12"]
MARKS = [" ", " ", "\n", "\u00a0", "\x1c", "\ufeff", "*", "**", "_", "__", "<br>", "<br />", "<b>", "</b>", "<i>"]
STYLES = ["\n# {}\n", "\n####### {}", "<H2 id=a>{}</h3>", "**{}**", "__{}__", "*{}*", "_{}_", "<em>{}</EM>"]
STYLES += ["<strong>{}</strong>", "<br>{}</b>", "<img>{}</i>", "***{}***", "#\n{}"]
MARKERS = ["[^1]", "[^1]:", "<SUP a>1</sup>", "<sup>12</sup>", "¹", "¹²", "[^*]", "<sup>*</sup>", "<sup "]
CELLS = ["a", "b", "c", "total", "totals", "**a**", "a &amp; b", "a<br>b", " ", "1 < 2", "<b>c</b>", "a<!-- b -->"]
SPANS = [""] * 8 + [" rowspan=2", " colspan='2'", ' ROWSPAN="3"', " rowspan=0", " colspan=0", " colspan=1.5"]
FIELDS = {
    "primary_language": ["en", "no", "null", "''", "0", "7", "y", "[]", "[a]", "'no'", "2020-01-01", "a: b", "~"],
    "is_rotation_valid": ["True", "yes", "off", "'TRUE'", "tRue", "1", "null"],
    "rotation_correction": ["0", "90", "'180'", "45", "90.0", "false", "true", "0x5a", "090", "1:30", "'-0'", "up"],
    "is_table": ["False", "on", "y", "N", "maybe", "'yes'", ""],
    "is_diagram": ["false", "NO", "true # so", "0"],
}


def prose(*extra):
    return "".join(pick(pick([WORDS, WORDS, MARKS, *extra])) + pick(["", " "]) for _ in range(rng.randrange(9)))


def phrase():
    return " ".join(rng.sample(WORDS, pick([1, 1, 2])))


def presence():
    window = {name: pick([None, None, 0, 8, 30]) for name in ["first_n", "last_n"]}
    text = phrase()
    test = {"type": pick(["present", "absent"]), "text": text, "case_sensitive": pick([True, False]), **window}
    return test, prose([text, text.lower(), text[1:]])


def order():
    before, after = rng.sample(WORDS[:4], 2)
    return {"type": "order", "before": before, "after": after}, prose([before], [after]) + prose([after[1:], before])


def styled():
    text = phrase()
    output = "".join(pick(STYLES).format(pick([text, text.upper(), prose()])) + pick(MARKS) for _ in range(3))
    return {"type": "format", "text": text, "format": pick(["heading", "bold", "italic"])}, output


def footnote():
    before, after = phrase(), phrase()
    test = {"appears_before_marker": pick([None, before]), "appears_after_marker": pick([None, after])}
    output = "".join(prose([before]) + pick(MARKERS) + pick([after, ""]) for _ in range(3))
    return {"type": "footnote", "marker": pick(["1", "1", "12", "*"]), **test}, output


def baseline():
    test = {"max_length": pick([None, None, 5]), "max_length_skips_image_alt_tags": pick([True, False])}
    output = prose(["![a long caption](x)", "![", "](", ")", "漢", "😀"]) + pick(WORDS + MARKS) * rng.randrange(6)
    return {"type": "baseline", "max_repeats": 3, **test}, output


def html_table(depth=0):
    def cell():
        name = pick(["td", "td", "th"])
        content = html_table(1) if depth == 0 and rng.random() < 0.02 else pick(CELLS)
        return f"<{name}{pick(SPANS)}>{content}" + pick([f"</{name}>"] * 20 + ["", "</p>"])

    width = rng.randrange(1, 4)
    rows = ["<tr>" + "".join(cell() for _ in range(pick([width] * 5 + [0, 2]))) + "</tr>" for _ in range(pick([1, 3]))]
    return "<table>" + pick(["{}", "<thead>{}</thead>"]).format(rows[0]) + "".join(rows[1:]) + pick(["</table>", ""])


def markdown_table():
    lines = [pick(["|", ""]) + "|".join(rng.choices(CELLS, k=pick([2, 3, 3]))) + pick(["|", ""]) for _ in range(3)]
    return "\n".join([lines[0], pick(["|---|:-:|", "text", "| - | - |"]), *lines[1:]])


def table():
    relations = rng.sample(["up", "down", "left", "right", "top_heading", "left_heading"], pick([0, 1, 1, 1, 2]))
    test = {name: pick(["a", "a", "c", "total", "a b", "a & b"]) for name in ["cell", *relations]}
    return {"type": "table", **test}, pick([html_table, html_table, markdown_table])()


def verdict(make):
    test, output = make()
    test = {"pdf": "a.pdf", "page": 1, "id": "a", "max_diffs": pick([0, 0, 1, 2]), **test}
    return {"test": test, "output": output, "passed": load_single_test(test).run(output)[0]}


def shapes():
    html = html_table()
    return {"html": html, "rectangular": [table.is_rectangular for table in parse_html_tables(html)]}


def front_matter():
    lines = [f"{name}: {pick(values) if rng.random() < 0.4 else values[0]}" for name, values in FIELDS.items()]
    lines = pick([lines] * 9 + [lines[1:], [*lines, "title: a"], [*lines, "is_table: true"]])
    text = pick(["---\n"] * 19 + ["\n---\n"]) + "\n".join(lines) + pick(["\n---\nText", "\n---", "\n----"])
    parser = FrontMatterParser(front_matter_class=PageResponse)
    try:
        fields = asdict(parser._parse_front_matter(*parser._extract_front_matter_and_text(text)))
    except (ValueError, TypeError):
        return {"transcription": text, "fields": None}
    fields["rotation_correction"] = int(fields["rotation_correction"])  # It may be False, which Python takes for 0.
    return {"transcription": text, "fields": {name: fields[name] for name in FIELDS}}


def verdicts(make, count):
    """As many passes as failures, since random tests mostly fail."""
    found = {True: [], False: []}
    while min(map(len, found.values())) < count // 2:
        try:
            case = verdict(make)
        except IndexError:
            continue  # olmOCR's own fault, for a rowspan past the last row that another cell cuts off.
        found[case["passed"]].append(case)
    return found[True][: count // 2] + found[False][: count // 2]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    count = int(sys.argv[1]) if sys.argv[1:] else 40
    kinds = [presence, order, styled, footnote, baseline, table, table]
    cases = [case for make in kinds for case in verdicts(make, count)]
    while len(cases) < (len(kinds) + 1) * count:
        try:
            cases.append(shapes())
        except IndexError:
            continue
    cases += [front_matter() for _ in range(2 * count)]
    write_lines(Path(sys.argv[2]) if sys.argv[2:] else FIXTURES / "cases.jsonl", cases)
