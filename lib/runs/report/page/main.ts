// Draws the page from its data: the table of runs, their warnings, charts, completions and options.
import type { PageData, RunData } from "../types.js";
import { Charts, loggedText } from "./charts.js";
import { colourOf, control, element, remembered, table, tableRow } from "./elements.js";
import { GroupBrowser } from "./groups.js";
import { estimateText, scoresView } from "./scores.js";

const optionOf = ({ options }: RunData, wanted: string) => options.find(([name]) => name === wanted)?.[1];

/** From the first logged value to the last. */
function changeOf(run: RunData, prefix: string): string {
  for (const metric of ["reward", "teacher_kl", "loss"]) {
    const steps = run.series.find(([name]) => name === prefix + metric)?.[1].steps;
    const ends = steps?.filter((_, index) => index === 0 || index === steps.length - 1);
    if (ends) return `${metric} ${ends.map((step) => loggedText(run, prefix + metric, step)).join(" → ")}`;
  }
  return "–";
}

function evaluationOf(run: RunData): string {
  const [score] = run.evaluation?.scores ?? [];
  return score ? `${score[0]} ${estimateText(score[1])}` : changeOf(run, "eval_");
}

function runsTable(runs: readonly RunData[], onToggle: (run: number, isShown: boolean) => void): HTMLElement {
  const rows = runs.map((run, index) => {
    const box = control("checkbox", `Show ${run.name}`, { checked: true });
    box.style.accentColor = colourOf(index);
    box.onchange = () => onToggle(index, box.checked);
    return tableRow("td", [
      element("label", "", box, element("b", "", run.name)),
      run.evaluation ? "evaluation" : (optionOf(run, "algorithm") ?? "–"),
      optionOf(run, "model")?.split("/").filter(Boolean).at(-1) ?? "–",
      run.evaluation ? "–" : `${run.step}${run.totalSteps === null ? "" : ` of ${run.totalSteps}`}`,
      run.state,
      changeOf(run, ""),
      evaluationOf(run),
    ]);
  });
  return table(["Run", "Algorithm", "Model", "Step", "State", "Training", "Evaluation"], rows);
}

function remarks(runs: readonly RunData[], kind: "warnings" | "notes"): HTMLElement[] {
  return runs.flatMap((run) =>
    run[kind].map((text) =>
      element(
        "p",
        kind === "warnings" ? "warning" : "faint",
        runs.length > 1 && element("b", "", `${run.name}. `),
        ...text.split(/(--[a-z-]+)/).map((piece, index) => (index % 2 === 1 ? element("code", "", piece) : piece)),
      ),
    ),
  );
}

/** Those that differ between the runs come first. */
function optionsView(runs: readonly RunData[]): HTMLElement {
  const names = [...new Set(runs.flatMap(({ options }) => options.map(([name]) => name)))];
  const valuesOf = (name: string) => runs.map((run) => optionOf(run, name) ?? "–");
  const differing = names.filter((name) => new Set(valuesOf(name)).size > 1);
  const rows = [...new Set([...differing, ...names])].map((name) =>
    tableRow("td", [name, ...valuesOf(name)], differing.includes(name) ? "differs" : ""),
  );
  const title = runs.length > 1 ? `Options (${differing.length} not the same)` : "Options";
  return element(
    "details",
    "",
    element("summary", "", title),
    table(["Option", ...runs.map(({ name }) => name)], rows),
  );
}

const RELOAD_SECONDS = 15;

function reloadSwitch(): HTMLElement {
  const box = control("checkbox", "Reload", { checked: remembered.get("reloads") === "true" });
  box.onchange = () => remembered.set("reloads", box.checked);
  setInterval(() => box.checked && location.reload(), 1000 * RELOAD_SECONDS);
  return element("label", "", box, `Reload every ${RELOAD_SECONDS} s`);
}

function drawPage({ runs, writtenAt }: PageData, body: HTMLElement): void {
  const browser = new GroupBrowser(runs);
  const charts = new Charts(runs, (step) => Number.isFinite(step) && browser.goTo(step));
  document.title = `${runs.map(({ name }) => name).join(", ")} · Cohort`;
  body.append(
    element(
      "header",
      "bar",
      element("h1", "", "Cohort report"),
      runs.some(({ state }) => state === "running") && reloadSwitch(),
      element("span", "faint", `Written ${new Date(writtenAt).toLocaleString()}`),
    ),
    runsTable(runs, (run, isShown) => charts.setShown(run, isShown)),
    ...remarks(runs, "warnings"),
    ...scoresView(runs),
  );
  if (!runs.every(({ evaluation }) => evaluation)) charts.appendTo(body);
  browser.appendTo(body);
  body.append(...remarks(runs, "notes"), optionsView(runs));
}

drawPage(JSON.parse(document.getElementById("data")?.textContent ?? ""), document.body);
