import { readFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { plansTable } from "../../bench/memory-plans.js";
import { parseArguments } from "../../lib/cli/arguments.js";
import { packageRoot } from "../../lib/common/files.js";
import { readModelShape } from "../../lib/models/folder.js";
import { openShape } from "../../lib/models/open.js";
import { bestFit } from "../../lib/policy/memory-fit.js";
import type { Job } from "../../lib/policy/memory-sizes.js";
import { remedies, slowPlanNotices } from "../../lib/policy/plan-advice.js";
import { planWork } from "../../lib/policy/planner.js";
import { stepSeconds } from "../../lib/policy/step-time.js";
import { decodeState } from "../../lib/runs/state.js";
import { modelRequestOf, resolveConfig, workloadOf } from "../../lib/trainer/config.js";
import { resumedPlan } from "../../lib/trainer/resume.js";
import { fixture, readJson } from "../support/models.js";
import { run } from "../support/runs.js";

const GIB = 2 ** 30;
const SHAPES = {
  tiny: await readModelShape(fixture("models/qwen2")),
  "7B": await readModelShape(fixture("shapes/qwen2.5-7b")),
  "72B": await readModelShape(fixture("shapes/qwen2.5-72b")),
};
const Q = SHAPES["7B"].parameters;

function job(values = {}, { size = "7B", device = "cuda:0", gibibytes = 80, host = 2000, flags = [] } = {}): Job {
  const { config } = resolveConfig("doctor", [...flags, { source: "test", values }]);
  const dtype = config.dtype === "auto" ? "bfloat16" : config.dtype;
  return {
    work: workloadOf(config, SHAPES[size], 512, true),
    hardware: { device, dtype, memory: gibibytes * GIB, hostMemory: host * GIB },
    options: config,
  };
}

const resumed = (job: Job, plan, config = job.options) =>
  resumedPlan(job, { state: { config: JSON.stringify(config), plan } });

it("counts the parameters that Qwen2.5's model cards give", () => {
  expect([Q, SHAPES["72B"].parameters]).toEqual([7_615_616_512, 72_706_203_648]);
});

describe("activations from sampling", () => {
  const keptOf = (values, gibibytes = 1000, device = "cpu") =>
    planWork(job({ max_completion_length: 100, ...values }, { device, gibibytes })).keptTokens;
  const WHOLE_STEP = 512 + 8 * 100;

  it("are kept on a CPU, and on a GPU only on request", () => {
    const onGpu = (values) => keptOf(values, 1000, "cuda:0");
    expect([keptOf({}), onGpu({}), onGpu({ reuse_activations: true })]).toEqual([WHOLE_STEP, 0, WHOLE_STEP]);
  });

  it.each([
    { reuse_activations: false },
    { processes: 2, sampler_processes: 1 },
    { processes: 2, zero_stage: 3 },
    { steps_per_generation: 4 },
  ])("are not kept with %j", (values) => expect(keptOf(values)).toBe(0));

  it("take only memory that is spare", () => {
    const kept = [145, 150, 170, 200, 300].map((gibibytes) => {
      const values = { gradient_accumulation_steps: 8, gradient_checkpointing: false };
      const { plan, needs } = bestFit(job(values, { device: "cpu", gibibytes }));
      // Resident memory has been measured 4% above the estimate.
      expect(1.05 * needs.device).toBeLessThan(gibibytes * GIB);
      return plan.keptTokens;
    });
    expect(kept).toEqual(kept.toSorted((a, b) => a - b));
    expect(new Set(kept).size).toBeGreaterThan(2);
  });
});

describe("what a process holds", () => {
  it.each([
    [0, [2, 4, 4, 8, 2]],
    [1, [2, 0.5, 4, 1, 2]],
    [2, [2, 0.5, 0.5, 1, 2]],
    [3, [0.25, 0.5, 0.5, 1, 0.25]],
  ])("at stage %i over 8 trainers is %j bytes a parameter", (zero_stage, bytes) => {
    const { trainer, sampler } = bestFit(job({ processes: 9, sampler_processes: 1, zero_stage, beta: 0.1 })).estimate;
    const { weights, masters, gradients, moments, reference } = { ...trainer.held, ...trainer.training };
    expect([weights, masters, gradients, moments, reference].map((part) => part / Q)).toEqual(bytes);
    expect(sampler.held).toEqual({ weights: 2 * Q, runtime: trainer.held.runtime });
  });

  it.each([
    [1, ["weights", "gradients"]],
    [2, ["weights"]],
    [3, []],
  ])("with offload at stage %i is only %j on the GPU", (zero_stage, parts) => {
    const { held, training, host } = bestFit(job({ processes: 8, zero_stage, offload: true })).estimate.trainer;
    const { runtime: _, ...stored } = held;
    expect([...Object.keys(stored), ...("gradients" in training ? ["gradients"] : [])]).toEqual(parts);
    expect(host.moments).toBe(Q);
  });

  it.each([{ dtype: "float32" }, { dtype: "bfloat16", beta: 0.1 }, { dtype: "float32", offload: true, zero_stage: 3 }])(
    "is what the engine measures, with %j",
    async (options) => {
      const { folder } = await run({ ...options, max_steps: 1 });
      const { runtime: _, ...held } = bestFit(job(options, { size: "tiny", device: "cpu" })).estimate.trainer.held;
      // The engine pads its buckets a little.
      const measured = readJson(folder, "memory.json");
      for (const [part, bytes] of Object.entries(held)) {
        expect(Math.abs(measured[part] - bytes), part).toBeLessThanOrEqual(0.05 * bytes);
      }
    },
  );
});

describe("choices", () => {
  it("shards more and recomputes as memory shrinks, and samples from shards only as a last resort", () => {
    const choices = [200, 80, 60, 48, 38, 28].map((gibibytes) => {
      const plan = planWork(job({ processes: 8, gradient_accumulation_steps: 8 }, { gibibytes }));
      return [plan.zeroStage, plan.recompute, plan.gatherForSampling];
    });
    expect(choices).toEqual([
      [0, false, true],
      [1, false, true],
      [1, true, true],
      [2, true, true],
      [3, true, true],
      [3, true, false],
    ]);
  });

  it("is within 2% of the fastest plan that fixing the stage and recomputation would give", () => {
    const fixings = [1, 2, 3].flatMap((zero_stage) =>
      [false, true].map((gradient_checkpointing) => ({ zero_stage, gradient_checkpointing })),
    );
    for (let gibibytes = 30; gibibytes <= 100; gibibytes += 5) {
      const values = { processes: 8, gradient_accumulation_steps: 8 };
      const open = job(values, { gibibytes });
      const others = fixings.map((fixed) => bestFit(job({ ...values, ...fixed }, { gibibytes })));
      const best = Math.min(...others.filter(({ fits }) => fits).map(({ plan }) => stepSeconds(open, plan)));
      expect(stepSeconds(open, planWork(open)), `${gibibytes} GiB`).toBeLessThanOrEqual(1.02 * best);
    }
  });

  it.each([1, 3])("takes the simplest plan and the full sizes on %i CPUs with ample memory", (processes) => {
    const values = { processes, max_completion_length: 16 };
    expect(planWork(job(values, { device: "cpu", gibibytes: 2000 }))).toMatchObject({
      zeroStage: 0,
      recompute: false,
      passTokens: 1920,
      prefillTokens: 2048,
      headSlice: 220,
      decodeRows: 220,
    });
  });

  it("gives the cache the room of prefill passes when that is what limits the decode batch", () => {
    const values = { offload: true, per_device_train_batch_size: 256, max_completion_length: 8000 };
    const [roomy, short] = [400, 24].map((gibibytes) => planWork(job(values, { gibibytes })).prefillTokens);
    expect(roomy).toBe(8192);
    expect(short).toBeLessThanOrEqual(1024);
    expect(short).toBeGreaterThanOrEqual(64);
  });

  it("gives a GPU longer passes and more rows than a CPU", () => {
    const [gpu, cpu] = ["cuda:0", "cpu"].map((device) =>
      planWork(job({ max_completion_length: 64 }, { device, gibibytes: 400 })),
    );
    expect(gpu.passTokens).toBeGreaterThan(2 * cpu.passTokens);
    expect(gpu.decodeRows).toBeGreaterThan(2 * cpu.decodeRows);
  });

  it("plans passes of whole groups, which is how the engine packs them", () => {
    const plan = planWork(job({ max_completion_length: 100 }, { device: "cpu", gibibytes: 400 }));
    expect(plan.passTokens).toBe(512 + 8 * 100);
  });

  it("keeps what the user has fixed", () => {
    const fixed = { zero_stage: 3, gradient_checkpointing: true, max_tokens_per_pass: 777, max_decode_rows: 5 };
    expect(planWork(job({ processes: 8, ds3_gather_for_generation: false, ...fixed }))).toMatchObject({
      zeroStage: 3,
      recompute: true,
      passTokens: 777,
      decodeRows: 5,
      gatherForSampling: false,
    });
  });
});

describe("on an H100", () => {
  const H100 = { gibibytes: 81_079 / 1024 };
  const batch = { gradient_accumulation_steps: 8, max_completion_length: 1024 };

  it("7B fits two, and samples from whole weights", () => {
    expect(planWork(job({ processes: 2, ...batch }, H100))).toMatchObject({ zeroStage: 3, gatherForSampling: true });
  });

  it.each([
    [2, { processes: 4, num_generations: 28, per_device_train_batch_size: 28, max_completion_length: 8000 }],
    [0.5, { offload: true, ...batch }],
  ])("a plan and libtorch's allocator leave %d GiB with %j", (margin, values) => {
    const { plan, needs } = bestFit(job(values, H100));
    expect(needs.device / GIB).toBeLessThan(H100.gibibytes - margin);
    const allocatorBytes = (81_079 - 600) * 2 ** 20 - margin * GIB;
    expect(planWork(job(values, H100))).toEqual({ ...plan, allocatorBytes });
  });

  it("7B on four never gives up its logit chunks or its decode batch to keep a lower stage", () => {
    for (let max_completion_length = 7000; max_completion_length <= 9000; max_completion_length += 50) {
      const values = { processes: 4, num_generations: 28, per_device_train_batch_size: 28, max_completion_length };
      const plan = planWork(job(values, H100));
      expect(plan.headSlice, `${max_completion_length} tokens`).toBeGreaterThan(800);
      expect(plan.decodeRows).toBe(512);
    }
  });

  it("a group that only just fits one pass is recomputed", () => {
    const values = { processes: 2, offload: true, zero_stage: 3, token_weight_span: 0.7, loss_type: "group" };
    const recomputes = (fixed, max_completion_length) =>
      planWork(job({ ...values, ...fixed, max_completion_length }, H100)).recompute;
    expect(recomputes({ gradient_checkpointing: false }, 2700)).toBe(false);
    expect([recomputes({}, 1800), recomputes({}, 2700)]).toEqual([false, true]);
  });

  it("a resumed run plans anew", () => {
    const eight = job({ processes: 8 }, H100);
    expect(resumed(eight, { ...planWork(eight), passTokens: 100 })).toEqual(planWork(eight));
  });
});

describe("a slow plan", () => {
  const noticesOf = (job: Job) => slowPlanNotices(job, planWork(job));
  const CRAMPED = [
    [/samples from shards/, { processes: 8, gradient_accumulation_steps: 8 }, 28],
    [
      /decodes only about \d+ rows/,
      { offload: true, per_device_train_batch_size: 256, max_completion_length: 8000 },
      24,
    ],
  ] as const;

  it.each(CRAMPED)("says that it %s, and names flags that make it fast", async (cause, values, gibibytes) => {
    const [notice] = noticesOf(job(values, { gibibytes }));
    expect(notice).toMatch(cause);
    for (const remedy of /faster with (.*)\.$/.exec(notice)[1].split("; or with ")) {
      const { layers } = await parseArguments(remedy.replace(" (as many GPUs)", "").split(" "));
      expect(noticesOf(job(values, { gibibytes, flags: layers })), remedy).toEqual([]);
    }
  });

  it("is not one that recomputes, or that the user has asked for", () => {
    expect(noticesOf(job({ processes: 2, gradient_accumulation_steps: 8 }))).toEqual([]);
    expect(noticesOf(job({ processes: 8, max_decode_rows: 1 }))).toEqual([]);
  });

  it("is reported by a run", async () => {
    const batch = { num_generations: 64, per_device_train_batch_size: 64, max_completion_length: 200 };
    const options = { ...batch, device: "cpu", max_steps: 1, gradient_checkpointing: true };
    const { message } = await run({ ...options, memory_limit: 0.01 }).catch((error) => error);
    const least = Number(/at least ([\d.]+) MiB/.exec(message)[1]);
    const { notices } = await run({ ...options, memory_limit: (least + 0.1) / 1024 });
    expect(notices.join("\n")).toMatch(/this plan is slow: .*decodes only about/);
  });
});

describe("refusals", () => {
  it("names the mildest options that would do", () => {
    expect(() => planWork(job({ processes: 8, zero_stage: 0 }))).toThrow(
      /needs at least .*fit with --zero-stage 1; or with --offload/,
    );
    expect(remedies(job({ zero_stage: 0 }, { size: "72B" }))).toContain("--zero-stage 3 --offload");
    expect(() => planWork(job({}, { device: "cpu", gibibytes: 8 }))).toThrow("No option makes it fit");
  });

  it("names a 4-bit base for an adapter", async () => {
    const { hardware, options } = job({ lora_r: 16, model: fixture("shapes/qwen2.5-7b") }, { gibibytes: 12 });
    const work = workloadOf(options, await openShape(modelRequestOf(options)), 512, true);
    expect(remedies({ work, hardware, options })).toContain("--load-in-4bit");
  });

  it("counts the host's memory when offloading", () => {
    expect(() => planWork(job({ offload: true }, { host: 32 }))).toThrow(
      /host's memory for each process, and 32.0 GiB/,
    );
  });

  it("either gives a plan that fits, or only advice that works as flags", async () => {
    const maybe = (...values) => fc.constantFrom(null, ...values);
    const options = fc.record({
      processes: fc.constantFrom(2, 8, 32),
      sampler_processes: fc.constantFrom(0, 1),
      zero_stage: maybe(0, 1, 2, 3),
      offload: fc.boolean(),
      beta: fc.constantFrom(0, 0.1),
      dtype: fc.constantFrom("float32", "bfloat16"),
      gradient_checkpointing: maybe(true, false),
      ds3_gather_for_generation: maybe(true, false),
      max_tokens_per_pass: maybe(100, 100_000),
      max_completion_length: fc.constantFrom(64, 1024, 30_000),
      gradient_accumulation_steps: fc.constantFrom(1, 64),
    });
    const machine = fc.record({
      size: fc.constantFrom("7B", "72B"),
      device: fc.constantFrom("cpu", "cuda:0"),
      gibibytes: fc.integer({ min: 16, max: 200 }),
    });
    const seen = { fitting: 0, advised: 0 };
    const property = fc.asyncProperty(options, machine, async (values, machine) => {
      const { fits, plan } = bestFit(job(values, machine));
      if (fits) {
        seen.fitting++;
        expect(Math.min(plan.passTokens, plan.cacheTokens, plan.decodeRows)).toBeGreaterThan(0);
        // More memory never makes a job too large.
        expect(bestFit(job(values, { ...machine, gibibytes: machine.gibibytes + 7 })).fits).toBe(true);
      }
      for (const remedy of fits ? [] : remedies(job(values, machine))) {
        seen.advised++;
        const { layers } = await parseArguments(remedy.replace(" (as many GPUs)", "").split(" "));
        expect(bestFit(job(values, { ...machine, flags: layers })).fits, remedy).toBe(true);
      }
    });
    await fc.assert(property, { seed: 1, numRuns: 200 });
    expect(Math.min(seen.fitting, seen.advised)).toBeGreaterThan(20);
  });
});

it("has its current table in docs/scaling.md", async () => {
  const bare = (text: string) => text.replace(/[ -]+/g, "");
  const page = readFileSync(join(packageRoot, "docs/scaling.md"), "utf8");
  expect(bare(page), "run: node dist/bench/memory-plans.js").toContain(bare(await plansTable()));
});

describe("a run that is resumed on a CPU", () => {
  const within = (gibibytes, values = {}) =>
    job({ gradient_accumulation_steps: 8, ...values }, { device: "cpu", gibibytes });

  it.each([135, 140, 150, 170, 300, 900])("keeps its plan for %i GiB, with as much memory or more", (gibibytes) => {
    const plan = planWork(within(gibibytes));
    expect([0, 1, 500].map((more) => resumed(within(gibibytes + more), plan))).toEqual([plan, plan, plan]);
  });

  it("keeps limits that running out of memory had lowered", () => {
    const plan = { ...planWork(within(300)), passTokens: 100, headSlice: 16, decodeRows: 3, recompute: true };
    expect(resumed(within(300), plan)).toEqual(plan);
  });

  it("cuts its cache and kept activations to less memory, and then gives up its passes", () => {
    const plan = planWork(within(900));
    const cut = resumed(within(200), plan);
    expect(cut).toEqual({ ...plan, cacheTokens: planWork(within(200)).cacheTokens, keptTokens: cut.keptTokens });
    expect(cut.keptTokens).toBeLessThan(plan.keptTokens);
    expect(resumed(within(140), plan)).toEqual(planWork(within(140)));
  });

  it("plans anew for new options", () => {
    const changed = within(300, { max_decode_rows: 4 });
    expect(resumed(changed, planWork(within(300)), within(300).options)).toEqual(planWork(changed));
  });

  it.each(["v4", "v5-grpo"])("plans anew from %s, which is from before the paged sampler", (name) => {
    const { plan } = decodeState(readFileSync(fixture("formats", name, "checkpoint-1/state.msgpack")), name);
    expect(resumed(within(900), plan)).toEqual(planWork(within(900)));
  });
});

it("plans an adapter by what the engine holds for it", async () => {
  const options = { lora_r: 4, lora_target_modules: "all-linear", beta: 0.1 };
  const held = readJson((await run({ ...options, max_steps: 1 })).folder, "memory.json");
  const { hardware, options: config } = job(
    { ...options, dtype: "float32", model: fixture("models/qwen2") },
    { device: "cpu" },
  );
  const work = workloadOf(config, await openShape(modelRequestOf(config)), 16, true);
  const planned = bestFit({ work, hardware, options: config }).estimate.trainer.held;
  for (const part of ["base", "weights", "gradients", "moments"])
    expect(planned[part] / held[part], part).toBeCloseTo(0.95, 0.7);
  expect([planned.reference, held.reference]).toEqual([0, 0]);
});

it("counts the cache of episodes that wait outside the decode batch", () => {
  const cacheWith = (values) =>
    bestFit(job({ ...values, max_decode_rows: 8, per_device_train_batch_size: 64 }, { gibibytes: 900 })).estimate
      .trainer.sampling.cache;
  expect(cacheWith({ environment: "world.js" }) / cacheWith({})).toBe(8);
});
