import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { fixture } from "../support/models.js";
import { faultyRun, PROCESS_COUNTS } from "./support.js";

const MISCHIEF = `
  if (once("spin")) for (;;);
  if (once("exit")) process.exit(3);
  if (once("eat")) for (const held = []; ; ) held.push(Buffer.allocUnsafeSlow(2 ** 28).fill(1));
  if (once("print")) for (;;) console.log("x".repeat(1000))`;
const REASONS = [
  /ran past its deadline/,
  /exit status 3/,
  /for its memory|ran past its deadline/,
  /printed more than 1 MiB/,
];

describe.for(PROCESS_COUNTS)("on %i", (processes) => {
  it("a reward that spins, exits, eats memory or floods its output costs one call each time", async () => {
    // One of them a step, since a step's notice quotes only its first failure.
    const oneEachStep = MISCHIEF.replaceAll("if (once(", "if (isFirstOfStep && once(");
    const first = `const isFirstOfStep = once("step " + fs.readdirSync(output).filter((name) => /^checkpoint/.test(name)).length);`;
    const run = await faultyRun(
      processes,
      { reward_timeout: 3, save_steps: 1, log_completions: true },
      first + oneEachStep,
    );
    const { status, stderr } = await run.go();
    expect(status).toBe(0);
    for (const reason of REASONS) expect(stderr).toMatch(reason);
    expect(stderr.length).toBeLessThan(20_000);
    expect(run.completions().flatMap(({ step, reward }) => (reward === null ? [step] : []))).toEqual([1, 2, 3, 4]);
    await run.allGone();
  });

  it("an environment that does the same costs one episode each time", async () => {
    const options = {
      model: fixture("sft/model"),
      chat: true,
      max_steps: 1,
      environment_timeout: 3,
      log_completions: true,
    };
    const run = await faultyRun(processes, options);
    const environment = join(run.scratch, "wild.js");
    writeFileSync(
      environment,
      `import * as fs from "node:fs";
       const once = (name) => { try { fs.writeFileSync(${JSON.stringify(run.scratch)} + "/" + name, "", { flag: "wx" }); return true; } catch {} };
       export function step() { ${MISCHIEF}; return { reward: 1, done: true }; }`,
    );
    expect(await run.go(["--environment", environment])).toMatchObject({ status: 0 });
    const faults = run.completions().map(({ faults }) => faults);
    expect(faults.map(({ length }) => length).sort()).toEqual([0, 0, 0, 0, 1, 1, 1, 1]);
    for (const reason of REASONS) expect(faults.join()).toMatch(reason);
    await run.allGone();
  });

  it("a worker that spins does not outlive kill -9 of the run", async () => {
    const run = await faultyRun(processes, { reward_timeout: 600 }, `once("spinning"); for (;;)`);
    const { child } = run.start();
    await expect.poll(() => existsSync(join(run.scratch, "spinning")), { timeout: 30_000 }).toBe(true);
    expect(run.processes().length).toBeGreaterThan(processes);
    child.kill("SIGKILL");
    await run.allGone();
  });
});
