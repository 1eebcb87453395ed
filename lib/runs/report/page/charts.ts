// A chart for each metric, with a line for each run and dots for its evaluations.
import type UPlot from "uplot";
import type { RunData, Series } from "../types.js";
import { coloured, colourOf, control, element, figure, remembered } from "./elements.js";
import { INTERVAL_BOUND, ownMetricIn, REWARD_PART } from "./metric-names.js";
import { estimateText } from "./scores.js";

declare const uPlot: typeof UPlot;

type Titled = [metric: string, title: string];

const HEIGHT = 150;
const AFTER_REWARDS: Titled[] = [
  ["completions/mean_length", "Completion length"],
  ["kl", "KL per token"],
  ["objective/kl", "KL per completion"],
  ["entropy", "Entropy"],
  ["frac_reward_zero_std", "Groups with equal rewards"],
  ["completions/clipped_ratio", "Completions cut off"],
  ["episodes/mean_turns", "Turns"],
  ["tokens_per_second", "Speed, tokens a second"],
];

interface Line extends Series {
  name: string;
  run: number;
  isEvaluation: boolean;
}

interface Chart {
  plot: UPlot;
  lines: Line[];
}

function linesOf(runs: readonly RunData[], metric: string): Line[] {
  return runs.flatMap(({ series }, run) =>
    series
      .filter(([name]) => name === metric || name === `eval_${metric}`)
      .map(([name, points]) => ({ ...points, name, run, isEvaluation: name !== metric }))
      .sort((a, b) => Number(a.isEvaluation) - Number(b.isEvaluation)),
  );
}

/** What was logged last at `step` or before, with its interval if it has one. */
export function loggedText({ series }: RunData, metric: string, step: number): string {
  const [value = null, low = null, high = null] = ["", "_ci_low", "_ci_high"].map((suffix) => {
    const { steps = [], values = [] } = series.find(([name]) => name === metric + suffix)?.[1] ?? {};
    return values[steps.findLastIndex((logged) => logged <= step)];
  });
  return estimateText({ value, low, high });
}

/** The name under which a run with one reward logs the same values again. */
const totalOf = (metric: string) =>
  metric
    .replace(REWARD_PART, "reward")
    .replace(/^rewards\/[^/]+\/std$/, "reward_std")
    .replace(/^rewards\/[^/]+\/(?=pass@)/, "");

/** Leaves out a chart whose lines are all in an earlier one. Unrelated metrics that are constant both stay. */
function withoutRepeats(runs: readonly RunData[], charts: readonly Titled[]): Titled[] {
  const drawn = new Map<string, Set<string>>();
  return charts.filter(([metric]) => {
    const lines = linesOf(runs, metric);
    const keys = lines.map(({ run, isEvaluation, steps, values }) =>
      JSON.stringify([run, isEvaluation, steps, values]),
    );
    const varies = lines.some(({ values }) => new Set(values).size > 1);
    const repeats = ([other, seen]: [string, Set<string>]) =>
      (varies || totalOf(metric) === other) && keys.every((key) => seen.has(key));
    if (!ownMetricIn(metric) && [...drawn].some(repeats)) return false;
    drawn.set(metric, new Set(keys));
    return true;
  });
}

/** An exponential moving average, with bias correction. */
function smoothed(values: readonly number[], weight: number): number[] {
  let [total, mass] = [0, 0];
  return values.map((value) => {
    [total, mass] = [weight * total + value, weight * mass + 1];
    return total / mass;
  });
}

/** The main ones first, and then all the others. */
function metricsOf(runs: readonly RunData[]): [main: Titled[], others: Titled[]] {
  const names = new Set(runs.flatMap(({ series }) => series.map(([name]) => name.replace(/^eval_/, ""))));
  const parts = [...names].filter((name) => REWARD_PART.test(name));
  const own = [...names].flatMap((name): Titled[] => {
    const found = ownMetricIn(name);
    return found ? [[name, `${found.reward}: ${found.key}`]] : [];
  });
  const isSupervised = runs.some(({ series }) => series.length > 0 && !series.some(([name]) => name === "reward"));
  const wanted: Titled[] = [
    ["teacher_kl", "KL to the teacher"],
    ["reward", "Reward"],
    ...parts.map((name): Titled => [name, name.replace(REWARD_PART, "Reward: $1")]),
    ...(isSupervised ? [["loss", "Loss"] satisfies Titled] : []),
    ...own,
    ...AFTER_REWARDS,
  ];
  const main = wanted.filter(([name]) => names.has(name));
  for (const [name] of main) names.delete(name);
  const others = [...names].filter((name) => !INTERVAL_BOUND.test(name) || ownMetricIn(name)).sort();
  const all = withoutRepeats(runs, [...main, ...others.map((name): Titled => [name, name])]);
  return [all.filter((chart) => main.includes(chart)), all.filter((chart) => !main.includes(chart))];
}

export class Charts {
  private readonly charts: Chart[] = [];
  private readonly hidden = new Set<number>();
  private readonly smoothing = control("range", "Smoothing", { min: "0", max: "0.98", step: "0.02" });

  constructor(
    private readonly runs: readonly RunData[],
    private readonly onStep: (step: number) => void,
  ) {
    const longest = Math.max(0, ...linesOf(runs, "step_time").map(({ steps }) => steps.length));
    this.smoothing.value = remembered.get("smoothing") ?? (longest > 50 ? "0.7" : "0");
    this.smoothing.onchange = () => remembered.set("smoothing", this.smoothing.value);
    this.smoothing.oninput = () => {
      for (const { plot, lines } of this.charts) plot.setData(this.dataOf(lines));
    };
  }

  appendTo(parent: HTMLElement): void {
    const [main, others] = metricsOf(this.runs);
    const hint = "Dots are evaluations. Drag to zoom, double-click to go back, click for a step's completions.";
    const isEmpty = main.length + others.length === 0;
    const [first, rest] = [element("div", "charts"), element("div", "charts")];
    const more = element("details", "", element("summary", "", `${others.length} more metrics`), rest);
    parent.append(
      element(
        "div",
        "bar",
        element("h2", "", "Charts"),
        element("span", "faint", isEmpty ? "No metrics have been logged." : hint),
        !isEmpty && element("label", "", "Smoothing", this.smoothing),
      ),
      first,
      others.length > 0 ? more : "",
    );
    this.draw(first, main);
    more.addEventListener("toggle", () => this.draw(rest, others), { once: true });
  }

  setShown(run: number, isShown: boolean): void {
    if (isShown) this.hidden.delete(run);
    else this.hidden.add(run);
    for (const { plot, lines } of this.charts) {
      for (const [index, line] of lines.entries()) {
        if (line.run !== run) continue;
        for (const series of [2 * index + 1, 2 * index + 2]) plot.setSeries(series, { show: isShown });
      }
    }
  }

  /** Each line twice: as logged, and smoothed. */
  private dataOf(lines: readonly Line[]): UPlot.AlignedData {
    const weight = Number(this.smoothing.value);
    return uPlot.join(
      lines.map(({ steps, values, isEvaluation }) => [steps, values, smoothed(values, isEvaluation ? 0 : weight)]),
    );
  }

  private seriesOf({ run, isEvaluation, steps }: Line): UPlot.Series[] {
    const [colour, show] = [colourOf(run), !this.hidden.has(run)];
    const points = { show: isEvaluation || steps.length === 1, size: 8, fill: colour };
    return [
      { show, stroke: `${colour}${isEvaluation ? "00" : "40"}`, spanGaps: true, points: { show: false } },
      { show, stroke: colour, width: isEvaluation ? 1 : 2, dash: isEvaluation ? [4, 4] : [], spanGaps: true, points },
    ];
  }

  private valuesAt(lines: readonly Line[], step: number): HTMLElement[] {
    const shown = lines.filter(({ run }) => !this.hidden.has(run));
    const values = shown.map(({ run, name, isEvaluation }) =>
      coloured(colourOf(run), `${isEvaluation ? "eval " : ""}${loggedText(this.runs[run] as RunData, name, step)}`),
    );
    return [element("span", "faint", Number.isFinite(step) ? `step ${step}` : "last"), ...values];
  }

  private draw(grid: HTMLElement, metrics: readonly Titled[]): void {
    const style = getComputedStyle(document.body);
    const rule = { stroke: style.getPropertyValue("--line"), width: 1 };
    const axis = {
      stroke: style.getPropertyValue("--faint"),
      grid: rule,
      ticks: { show: false },
      font: "11px system-ui",
    };
    const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    for (const [metric, title] of metrics) {
      const lines = linesOf(this.runs, metric);
      const [values, area] = [element("div", "values"), element("div", "")];
      const heading = Object.assign(element("h3", "", title), { title: metric });
      grid.append(element("section", "card chart", heading, values, area));
      const stepUnder = ({ cursor, data }: UPlot) => data[0][cursor.idx ?? -1] ?? Number.POSITIVE_INFINITY;
      const showValues = (plot: UPlot) => values.replaceChildren(...this.valuesAt(lines, stepUnder(plot)));
      const options: UPlot.Options = {
        width: area.clientWidth,
        height: HEIGHT,
        legend: { show: false },
        cursor: { y: false, points: { show: false }, sync: { key: "steps" } },
        scales: { x: { time: false, range: (_, min, max) => (min < max ? [min, max] : [min - 1, max + 1]) } },
        axes: [
          { ...axis, size: 24, incrs: wholeSteps },
          { ...axis, size: 50, space: 24, values: (_, ticks) => ticks.map(figure) },
        ],
        series: [{}, ...lines.flatMap((line) => this.seriesOf(line))],
        hooks: { setCursor: [showValues], draw: [showValues] },
      };
      const plot = new uPlot(options, this.dataOf(lines), area);
      plot.over.addEventListener("click", () => this.onStep(stepUnder(plot)));
      new ResizeObserver(() => plot.setSize({ width: area.clientWidth, height: HEIGHT })).observe(area);
      this.charts.push({ plot, lines });
    }
  }
}
