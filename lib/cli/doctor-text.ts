import { counted, formatBytes } from "../common/format.js";
import type { Machine } from "../policy/hardware.js";
import type { ProcessMemory } from "../policy/memory-estimate.js";
import { type Parts, total } from "../policy/memory-sizes.js";
import { advice } from "../policy/plan-advice.js";
import type { Examination } from "./doctor-machine.js";
import type { RunReport } from "./doctor-run.js";
import { passText } from "./summary.js";

type Line = [name: string, value: string];

const labelled = (lines: Line[]) => lines.map(([name, value]) => `${`${name}:`.padStart(11)} ${value}`).join("\n");
const notes = (notices: string[]) => notices.map((notice): Line => ["note", notice]);

function deviceLines(machine: Machine, processor: string): Line[] {
  const cuda = machine.cudaKernels ? "with CUDA" : "with CUDA, but without Cohort's own CUDA kernels (no nvcc)";
  const bfloat16 = `${machine.cpuHasBfloat16 ? "with" : "no"} bfloat16 instructions`;
  const gpus = machine.gpus.map(
    ({ name, memory, capability }, index): Line => [
      `cuda:${index}`,
      `${name} (${formatBytes(memory)}, sm_${capability.join("")})`,
    ],
  );
  return [
    ["libtorch", `${machine.libtorch}, ${machine.builtWithCuda ? cuda : "without CUDA"}`],
    ["cpu", `${processor} (${counted(machine.cores, "core")}; ${machine.cpuKernels}; ${bfloat16})`],
    ["memory", formatBytes(machine.memory)],
    ...(gpus.length > 0 ? gpus : [["cuda", "no GPU"] satisfies Line]),
    ...(machine.mps ? [["mps", "available with --device mps"] satisfies Line] : []),
  ];
}

function checkLines({ device, dtype, kernels }: Examination["checks"][number]): Line[] {
  const failed = kernels.filter(({ passed }) => !passed);
  return [
    [
      "self-check",
      `${device}, ${dtype}: ${kernels.length - failed.length} of ${counted(kernels.length, "kernel")} passed`,
    ],
    ...failed.map(({ kernel, detail }): Line => ["failed", `${kernel}: ${detail}`]),
  ];
}

export function machineText({ node, processor, media, machine, problem = "", notices, checks }: Examination): string {
  const engine: Line[] = machine ? deviceLines(machine, processor) : [["problem", problem]];
  const optional = Object.entries(media).map(([kind, missing]): Line => [kind, missing ?? "ready"]);
  return labelled([["node", node], ...engine, ...optional, ...checks.flatMap(checkLines), ...notes(notices)]);
}

function memoryTable(title: string, memory: ProcessMemory, { margin, hardware }: RunReport): string {
  const { held, training, sampling, peak, host } = memory;
  const row = (name: string, bytes: number) => `  ${name.padEnd(32)}${formatBytes(bytes).padStart(12)}`;
  const rows = (prefix: string, parts: Parts) =>
    Object.entries(parts).flatMap(([name, bytes]) => (bytes > 0 ? [row(prefix + name, bytes)] : []));
  return [
    `Estimated memory of ${title}:`,
    ...rows("", held),
    ...rows("training: ", training),
    ...rows("sampling: ", sampling),
    row("peak", peak),
    ...rows("", margin > 0 ? { margin, "free beyond the margin": hardware.memory - peak - margin } : {}),
    ...rows("host: ", total(host) > 0 ? { ...host, total: total(host) } : {}),
  ].join("\n");
}

function planLines({ plan, samplers }: RunReport): Line[] {
  const shards = plan.zeroStage === 3 && samplers === 0;
  const gathering = plan.gatherForSampling ? ", gathering the weights to sample" : ", sampling from shards";
  return [
    ["sharding", `stage ${plan.zeroStage}${shards ? gathering : ""}`],
    ["each pass", passText(plan)],
    ["logits", `for up to ${counted(plan.headSlice, "token")} at a time`],
    ["prefill", `up to ${counted(plan.prefillTokens, "token")} at a time`],
    [
      "decoding",
      `up to ${counted(plan.decodeRows, "row")}, with a cache of up to ${counted(plan.cacheTokens, "token")}`,
    ],
  ];
}

export function runText(run: RunReport): string {
  const { model, hardware, prompt, estimate } = run;
  const roles = counted(run.trainers, "trainer") + (run.samplers > 0 ? ` and ${counted(run.samplers, "sampler")}` : "");
  const summary = labelled([
    ["model", `${model.name} (${model.family}, ${counted(model.parameters, "parameter")})`],
    [
      "processes",
      `${roles} on ${hardware.device.split(":")[0]}, ${hardware.dtype}, ${formatBytes(hardware.memory)} each`,
    ],
    ["each row", `a prompt of ${counted(prompt.tokens, "token")} (${prompt.source}) and ${run.completionTokens} more`],
    ...(run.fits ? planLines(run) : [["sharding", `stage ${run.plan.zeroStage}`] satisfies Line]),
    ...notes(run.notices),
  ]);
  return [
    summary,
    memoryTable("each trainer", estimate.trainer, run),
    ...(estimate.sampler ? [memoryTable("each sampler", estimate.sampler, run)] : []),
    run.fits ? "It fits." : `${run.shortfall} ${advice(run.remedies)}`,
  ].join("\n\n");
}
