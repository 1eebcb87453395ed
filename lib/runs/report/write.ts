// Writes report.html: style, script and data in one self-contained file.
import { createHash } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { join } from "node:path";
import { messageOf } from "../../common/errors.js";
import { packageRoot, replaceFile } from "../../common/files.js";
import { keyHider } from "../../common/secrets.js";
import { isRecord } from "../../common/values.js";
import type { ObserverOpener } from "../observer.js";
import { readRuns } from "./runs.js";
import { STYLE } from "./style.js";
import type { PageData, RunData, RunState } from "./types.js";

export const REPORT_FILE = "report.html";

/** The modules of page/, each after those that it imports. They end up in one scope. */
const MODULES = ["elements", "metric-names", "scores", "charts", "groups", "main"];
/** Serialised one series or group at a time, so that no single JSON.stringify blocks the event loop. */
const SPLIT_KEYS = new Set(["runs", "series", "logs", "groups"]);
const WRITE_CHARACTERS = 1 << 17;

const chartLibrary = (name: string) => readFile(createRequire(import.meta.url).resolve(`uplot/dist/${name}`), "utf8");

async function pageScript(): Promise<string> {
  const modules = await Promise.all(
    MODULES.map((name) => readFile(join(packageRoot, "dist/lib/runs/report/page", `${name}.js`), "utf8")),
  );
  const joined = modules.join("\n").replace(/^import .*;$|^export /gm, "");
  return `${await chartLibrary("uPlot.iife.min.js")}\n${joined}`;
}

function* jsonPieces(value: unknown, hide: (text: string) => string): Generator<string> {
  if (!isRecord(value) || !Object.keys(value).some((key) => SPLIT_KEYS.has(key))) {
    const json = JSON.stringify(value, (_, item: unknown) => (typeof item === "string" ? hide(item) : item));
    // With no "<" in it, no text can end its script element.
    yield json.replaceAll("<", "\\u003c");
    return;
  }
  for (const [index, [key, member]] of Object.entries(value).entries()) {
    yield `${index === 0 ? "{" : ","}"${key}":`;
    if (SPLIT_KEYS.has(key) && Array.isArray(member)) {
      yield "[";
      for (const [place, item] of member.entries()) {
        if (place > 0) yield ",";
        yield* jsonPieces(item, hide);
      }
      yield "]";
    } else yield* jsonPieces(member, hide);
  }
  yield "}";
}

async function* pageText(data: PageData): AsyncGenerator<string> {
  const script = await pageScript();
  const hash = createHash("sha256").update(script).digest("base64");
  let text = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-${hash}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Cohort report</title>
<style>${await chartLibrary("uPlot.min.css")}${STYLE}</style>
<body>
<noscript>This report needs JavaScript to draw itself.</noscript>
<script type="application/json" id="data">`;
  for (const piece of jsonPieces(data, keyHider())) {
    text += piece;
    if (text.length < WRITE_CHARACTERS) continue;
    yield text;
    text = "";
  }
  yield `${text}</script>\n<script type="module">${script}</script>\n</body>\n</html>\n`;
}

export function writeReport(path: string, runs: RunData[]): Promise<void> {
  return replaceFile(path, (temporary) =>
    writeFile(temporary, pageText({ writtenAt: new Date().toISOString(), runs })),
  );
}

const MIN_INTERVAL_MS = 2000;
/** The pause after a refresh is this multiple of its duration, so that refreshing takes at most 1% of one core. */
const INTERVAL_FACTOR = 100;

/** Refreshes report.html during a run. Only the end of the run waits for it, and it never fails the run. */
export const openReport: ObserverOpener = async ({ config: { output_dir: folder }, notice }) => {
  const path = join(folder, REPORT_FILE);
  let totalSteps: number | null = null;
  let [hasStarted, isStale, isClosed, hasFailed] = [false, false, false, false];
  let refreshing: Promise<void> | undefined;
  let timer: NodeJS.Timeout | undefined;

  async function write(state: RunState): Promise<void> {
    try {
      await writeReport(path, await readRuns([{ folder, live: { state, totalSteps } }]));
    } catch (error) {
      if (!hasFailed) notice(`${path} could not be written, which does not affect training: ${messageOf(error)}`);
      hasFailed = true;
    }
  }

  async function refresh(): Promise<void> {
    const started = performance.now();
    isStale = false;
    await write("running");
    if (isClosed) return;
    const interval = Math.max(MIN_INTERVAL_MS, INTERVAL_FACTOR * (performance.now() - started));
    timer = setTimeout(() => {
      refreshing = isStale ? refresh() : undefined;
    }, interval).unref();
  }

  return {
    onEvent(event) {
      if (event.type === "start") [hasStarted, totalSteps] = [true, event.summary.training?.totalSteps ?? null];
      else if (event.type !== "logged") return;
      isStale = true;
      refreshing ??= refresh();
    },
    async close(end) {
      isClosed = true;
      clearTimeout(timer);
      await refreshing;
      if (hasStarted) await write(end);
    },
  };
};
