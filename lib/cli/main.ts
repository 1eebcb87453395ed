// The command: parses its arguments, runs, and turns the outcome into an exit status.
import { constants } from "node:os";
import { type Command, type Layer, resolveConfig } from "../config/index.js";
import { CohortError, codeOf } from "../shared/errors.js";
import { evaluateModel } from "../training/evaluate-model.js";
import { runTraining } from "../training/run.js";
import { parseArguments } from "./arguments.js";
import { runDemo } from "./demo.js";
import { Display } from "./display.js";
import { runDoctor } from "./doctor.js";

const STOP_SIGNALS = ["SIGINT", "SIGTERM"] as const;
type StopSignal = (typeof STOP_SIGNALS)[number];
/** npm and torchrun pass on a signal that the process has already had. That must not count as a second Ctrl-C. */
const ECHO_MILLISECONDS = 1000;

const statusFor = (signal: StopSignal) => 128 + constants.signals[signal];

/** The first signal asks the run to save and stop; a later Ctrl-C ends it at once. */
function stopOnSignals(display: Display): AbortSignal {
  const stop = new AbortController();
  let firstAt = 0;
  for (const name of STOP_SIGNALS) {
    process.on(name, () => {
      if (!stop.signal.aborted) {
        firstAt = performance.now();
        display.warn("Stopping after a checkpoint. Press Ctrl-C again to stop at once.");
        stop.abort(name);
      } else if (name === "SIGINT" && performance.now() - firstAt > ECHO_MILLISECONDS) {
        // Exiting in the usual way would wait for the engine's pass to end.
        process.removeAllListeners(name).kill(process.pid, name);
      }
    });
  }
  return stop.signal;
}

async function run(command: Command, layers: Layer[], display: Display, signal: AbortSignal): Promise<void> {
  if (command === "demo") return runDemo(layers, display, signal);
  const { config, notices } = resolveConfig(command, layers);
  for (const message of notices) display.show({ type: "notice", message });
  await (command === "eval" ? evaluateModel : runTraining)(config, { emit: display.show, signal });
}

function report(error: unknown, display: Display): number {
  const signal = STOP_SIGNALS.find((name) => name === error);
  if (signal) return statusFor(signal);
  // A stack trace helps only with a fault of ours.
  const isExplained = error instanceof CohortError || codeOf(error)?.match(/^E[A-Z]+$/);
  display.warn(`error: ${error instanceof Error ? (isExplained ? error.message : error.stack) : error}`);
  return error instanceof CohortError && error.code.startsWith("BAD_") ? 2 : 1;
}

export async function main(argv: string[]): Promise<number> {
  // A reader that goes away, such as `head`, is no reason to lose a run.
  for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {});
  const display = new Display(process.stdout, process.stderr);
  try {
    const parsed = await parseArguments(argv);
    if ("text" in parsed) display.print(parsed.text);
    else if (parsed.doctor) return await runDoctor(parsed.layers, parsed.doctor, (text) => display.print(text));
    else await run(parsed.command, parsed.layers, display, stopOnSignals(display));
    return 0;
  } catch (error) {
    return report(error, display);
  } finally {
    display.close();
  }
}
