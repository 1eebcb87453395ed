// Whether a run's loss has fallen, or its reward risen, since it began.

import { mean, std } from "../common/statistics.js";
import { sum } from "../common/values.js";

/** A mean over one step or several. */
interface Point {
  steps: number;
  value: number;
}

export interface Change {
  steps: number;
  from: number;
  to: number;
}

const FEWEST_STEPS = { loss: 10, reward: 20 };
const START_STEPS = { loss: 3, reward: 5 };
const LEAST_FALL = 0.05;
/** A loss that starts below this has little room to fall. */
const LOW_LOSS = 0.05;

const stepsIn = (points: readonly Point[]) => sum(points.map(({ steps }) => steps));
const meanOf = (points: readonly Point[]) => sum(points.map(({ steps, value }) => steps * value)) / stepsIn(points);

/** The fewest points from the start that cover so many steps. */
function leading(points: readonly Point[], steps: number): Point[] {
  let covered = 0;
  return points.filter((point) => {
    covered += point.steps;
    return covered - point.steps < steps;
  });
}

export class Trend {
  private readonly points: Point[] = [];
  steps = 0;

  add(value: number | undefined, steps: number): void {
    if (value === undefined || !Number.isFinite(value)) return;
    this.points.push({ steps, value });
    this.steps += steps;
  }

  /** Compares with the first steps, because most of a supervised run's fall comes early. */
  flatLoss(): Change | undefined {
    const { points, steps } = this;
    if (steps < FEWEST_STEPS.loss || points.length < 2) return undefined;
    const [from, to] = [meanOf(leading(points, START_STEPS.loss)), meanOf(this.lastThird())];
    return from > LOW_LOSS && to > (1 - LEAST_FALL) * from ? { steps, from, to } : undefined;
  }

  /** The last third must beat the first steps or the first third by a standard error. */
  flatReward(): Change | undefined {
    const { points, steps } = this;
    const [first, last] = [leading(points, steps / 3), this.lastThird()];
    if (steps < FEWEST_STEPS.reward || last.length < 2) return undefined;
    const values = last.map(({ value }) => value);
    const hasRisenFrom = (start: readonly Point[]) =>
      mean(values) - meanOf(start) > std(values) * Math.sqrt(1 / start.length + 1 / last.length);
    if (hasRisenFrom(first) || hasRisenFrom(leading(points, START_STEPS.reward))) return undefined;
    return { steps, from: meanOf(first), to: meanOf(last) };
  }

  private lastThird(): Point[] {
    return leading(this.points.toReversed(), this.steps / 3);
  }
}
