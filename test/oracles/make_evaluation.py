"""Writes test/fixtures/evaluation.json: SciPy's intervals, and transformers' early stops and kept checkpoints.

Needs: pip install -r test/oracles/requirements.txt -r test/oracles/requirements-symbolic.txt
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import stats
from transformers import EarlyStoppingCallback, Trainer, TrainerControl, TrainerState
from transformers.trainer_utils import rotate_checkpoints

random = np.random.default_rng(0)


def intervals():
    graded = [random.normal(size=size).round(2) for size in (2, 3, 4, 7, 30, 101)]
    for scores in graded:
        yield {"scores": scores.tolist(), "interval": list(stats.ttest_1samp(scores, 0).confidence_interval())}
    for passes, rows in [(0, 8), (8, 8), (1, 2), (3, 20), (33, 48)]:
        interval = stats.binomtest(passes, rows).proportion_ci(method="wilson")
        yield {"scores": [1] * passes + [0] * (rows - passes), "interval": list(interval)}


def paired():
    before = random.random(12).round(2)
    after = (before + random.normal(0.1, 0.1, 12)).round(2)
    interval = stats.ttest_rel(after, before).confidence_interval()
    return {"before": before.tolist(), "after": after.tolist(), "interval": list(interval)}


def ranking(greater, patience, threshold, limit):
    """One evaluation and one checkpoint a step, in the order of Trainer._maybe_log_save_evaluate."""
    values = (random.integers(0, 8, size=8) / 8).tolist()
    args = SimpleNamespace(metric_for_best_model="reward", greater_is_better=greater, save_strategy="steps")
    state, control, callback = TrainerState(), TrainerControl(), EarlyStoppingCallback(patience, threshold)
    with tempfile.TemporaryDirectory() as folder:
        for step, value in enumerate(values, 1):
            state.global_step = step
            callback.on_evaluate(args, state, control, {"eval_reward": value})
            Trainer._determine_best_metric(SimpleNamespace(args=args, state=state), {"eval_reward": value}, None)
            Path(folder, f"checkpoint-{step}").mkdir()
            rotate_checkpoints(folder, limit, f"{folder}/checkpoint-{state.best_global_step}")
            if control.should_training_stop:
                break
        kept = sorted(path.name for path in Path(folder).iterdir())
    options = {
        "greater_is_better": greater,
        "early_stopping_patience": patience,
        "early_stopping_threshold": threshold,
        "save_total_limit": limit,
    }
    return {
        "options": options,
        "values": values,
        "last": state.global_step,
        "best": state.best_global_step,
        "kept": kept,
    }


cases = [
    (True, 2, 0, 1),
    (False, 3, 0, 2),
    (True, 3, 0.25, 3),
    (False, 2, 0.125, 1),
    (True, 8, 0, 2),
    (False, 4, 0.5, 3),
]
recorded = {"intervals": list(intervals()), "paired": paired(), "rankings": [ranking(*case) for case in cases]}
Path(__file__).parent.parent.joinpath("fixtures/evaluation.json").write_text(json.dumps(recorded) + "\n")
