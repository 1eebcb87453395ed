"""Writes test/fixtures/ocr/fuzzy.jsonl: what RapidFuzz and fuzzysearch say of random strings.

Needs: pip install rapidfuzz==4.0.1 fuzzysearch==0.8.1
"""

import json
import random
from pathlib import Path

from fuzzysearch import find_near_matches
from rapidfuzz import fuzz

FIXTURES = Path(__file__).parent.parent / "fixtures" / "ocr"
ALPHABETS = ["ab", "abcde ", "abcdefghijklmnopqrstuvwxyz  ", "aé漢𝑥😀 "]


def text_of(rng, alphabet, length):
    return "".join(rng.choices(alphabet, k=length))


def edited(rng, text, alphabet, edits):
    for _ in range(edits):
        place = rng.randrange(len(text) + 1)
        text = text[:place] + text_of(rng, alphabet, rng.randrange(2)) + text[place + rng.randrange(2) :]
    return text


def scores(rng):
    alphabet = rng.choice(ALPHABETS)
    a = text_of(rng, alphabet, rng.choice([0, 1, 5, 12, 13, 31, 32, 33, 64, 65, 100]))
    before, after = (text_of(rng, alphabet, rng.choice([0, 0, 3, 30])) for _ in range(2))
    b = before + edited(rng, a, alphabet, rng.choice([0, 1, 3, 40]))[rng.choice([0, 0, 4]) :] + after
    return {"a": a, "b": b, "ratio": fuzz.ratio(a, b) / 100, "partial": fuzz.partial_ratio(a, b) / 100}


def search(rng):
    alphabet = ALPHABETS[2] + "é𝑥"
    needle = text_of(rng, alphabet, rng.choice([6, 10, 20, 40]))
    distance = rng.randrange(4)
    copies = [edited(rng, needle, alphabet, rng.randrange(6)) for _ in range(rng.randrange(4))]
    text = "".join(copy + text_of(rng, alphabet, rng.choice([0, 10])) for copy in copies)
    found = find_near_matches(needle, text, max_l_dist=distance)
    return {"needle": needle, "text": text, "distance": distance, "found": [[m.start, m.end, m.dist] for m in found]}


def write_lines(path, cases):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(case, ensure_ascii=False) + "\n" for case in cases), encoding="utf-8")


if __name__ == "__main__":
    rng = random.Random(0)
    write_lines(FIXTURES / "fuzzy.jsonl", [make(rng) for make in [scores, search] for _ in range(120)])
