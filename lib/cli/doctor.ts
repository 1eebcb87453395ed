// The doctor command: what this machine has, and what a run would need of it.
import type { Layer } from "../config/layers.js";
import type { DoctorFlags } from "./doctor-flags.js";
import { examineMachine, isHealthy } from "./doctor-machine.js";
import { examineRun } from "./doctor-run.js";
import { machineText, runText } from "./doctor-text.js";

/** Gives the exit status: 1 if the engine cannot be trusted here, and 2 if the run would be refused. */
export async function runDoctor(layers: Layer[], flags: DoctorFlags, print: (text: string) => void): Promise<number> {
  const examination = await examineMachine();
  // Shown first, since it may explain an error in what follows.
  if (!flags.json) print(machineText(examination));
  // Only the engine knows the sizes of a model's blocks.
  const run = examination.machine && (await examineRun(layers, flags, examination.machine));
  if (flags.json) print(JSON.stringify({ ...examination, run }, null, 2));
  else if (run) print(`\n${runText(run)}`);
  if (!isHealthy(examination)) return 1;
  return run?.fits === false ? 2 : 0;
}
