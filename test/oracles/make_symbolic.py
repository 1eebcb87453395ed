"""Writes test/fixtures/symbolic/oracle.json: Python's values of random formulas, and SciPy's fits of their constants.

Also writes examples/data/power.csv. Needs: pip install -r test/oracles/requirements-symbolic.txt
"""

import json
import random
import re
from itertools import count
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

ROOT = Path(__file__).parent.parent.parent
FUNCTIONS = {name: getattr(np, name) for name in ["sin", "cos", "tan", "asin", "exp", "log", "sqrt", "abs"]}
ROWS = 24


def random_text(rng, leaves, operators, depth):
    """Operands are joined with no brackets, so that precedence decides the meaning."""

    def operand():
        sign = rng.choice(["", "", "", "", "-", "+"])
        if depth == 0 or rng.random() < 0.6:
            return sign + rng.choice(leaves)
        return f"{sign}{rng.choice(['', '', '', *FUNCTIONS])}({random_text(rng, leaves, operators, depth - 1)})"

    return operand() + "".join(rng.choice(operators) + operand() for _ in range(rng.randint(1, 3)))


def compiled(text, inputs):
    """Only text that this script wrote is evaluated."""
    places = count()
    source = re.sub(r"\b\d+\.\d+", r"number(\g<0>)", text).replace("**C", "**2")
    source = re.sub("C", lambda _: f"c[{next(places)}]", source)
    names = {**FUNCTIONS, "number": np.float64, **{f"x_{i + 1}": column for i, column in enumerate(inputs)}}
    return (lambda c: eval(source, {**names, "c": c}) + np.zeros(len(inputs[0]))), next(places)


def values(rng, inputs):
    while True:
        text = random_text(rng, ["x_1", "x_2", "x_3", "2.0", "0.5"], [" + ", " - ", "*", "/", "**"], 1)
        result = compiled(text, inputs[:, :2])[0]([])
        if not (np.abs(result) > 1e6).any():
            return {"expression": text, "values": [value if np.isfinite(value) else None for value in result]}


def fit(rng, inputs, target):
    while True:
        text = random_text(rng, ["x_1", "x_2", "x_3", "C", "C*x_1", "C*x_2", "x_3**C"], [" + ", "*", "/"], 1)
        formula, constants = compiled(text, inputs)
        if constants > 0 and np.isfinite(formula(np.ones(constants))).all():
            break

    def loss(c):
        error = np.mean((formula(c) - target) ** 2)
        return error if np.isfinite(error) else np.inf

    found = minimize(loss, np.ones(constants), method="L-BFGS-B", bounds=[(-2, 2)] * constants)
    return {"expression": text, "r2": 1 - min(loss(found.x), loss(np.ones(constants))) / np.var(target)}


def write_example(rng):
    pairs = [(round(rng.uniform(1, 24), 1), round(rng.uniform(2, 100), 1)) for _ in range(60)]
    lines = ["voltage,resistance,power", *(f"{volts},{ohms},{volts**2 / ohms:.5g}" for volts, ohms in pairs)]
    (ROOT / "examples/data/power.csv").write_text("\n".join(lines) + "\n")


def main():
    np.seterr(all="ignore")
    rng = random.Random(0)
    inputs = np.array([[round(rng.uniform(0.2, 3), 3) for _ in range(ROWS)] for _ in range(3)])
    target = np.round(1.3 * inputs[0] * inputs[1] - 0.7 * inputs[2] + np.sin(inputs[0]), 3)
    oracle = {
        "inputs": inputs.tolist(),
        "target": target.tolist(),
        "values": [values(rng, inputs) for _ in range(150)],
        "fits": [fit(rng, inputs, target) for _ in range(200)],
    }
    folder = ROOT / "test/fixtures/symbolic"
    folder.mkdir(exist_ok=True)
    (folder / "oracle.json").write_text(json.dumps(oracle) + "\n")
    write_example(random.Random(1))


if __name__ == "__main__":
    main()
