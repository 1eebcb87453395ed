// Calls as programs have written them. It is only compiled. Add to it, and never change what is here.
import * as cohort from "cohort-rl";

const chat: cohort.Prompt = [{ role: "user", content: "Hello", name: "anything" }];
const reward: cohort.RewardFunction = async ({ completion, completionIds, finishReason, row }) =>
  finishReason === "stop" && row.answer ? { reward: completion.length, metrics: { ids: completionIds.length } } : null;
const ofGroup: cohort.GroupReward = { name: "group", scoreGroup: (inputs) => inputs.map(() => 0) };
const ofModel: cohort.ModelReward = {
  name: "model",
  model: "folder",
  scoreGroup: (inputs, model) => model.score(inputs.map(({ completion }) => completion)),
};

function numbersIn(event: cohort.TrainEvent): (number | undefined)[] {
  if (event.type === "download") return [event.file.length, event.bytes, event.totalBytes];
  if (event.type === "start") return [event.step, event.totalSteps];
  if (event.type === "step") return [event.step, event.totalSteps, event.metrics.reward];
  if (event.type === "evaluation") return [event.step, event.metrics.reward];
  return event.type === "checkpoint" ? [event.folder.length] : [];
}

export async function run(signal: AbortSignal, rows: AsyncIterable<{ prompt: string }>): Promise<string | undefined> {
  await cohort.train({ model: "folder", data: "rows.jsonl", reward: "math", num_generations: 4, processes: 2 });
  const { outputDir, step, metrics, dryRun } = await cohort.train({
    ...{ model: "folder", data: [{ prompt: chat }], evalData: rows, maxSteps: 1, dryRun: true, signal },
    reward: [reward, ofGroup, ofModel],
    onProgress: numbersIn,
    onNotice: (message: string) => message,
  });
  const counts: (number | null | undefined)[] = [step, metrics.loss, dryRun?.rows, dryRun?.steps, dryRun?.promptTokens];
  counts.push(dryRun?.samples[0]?.rewards.math, dryRun?.samples[0]?.completion.length);
  return dryRun?.prompt ?? outputDir;
}

export async function loop(signal: AbortSignal): Promise<[boolean, ...number[]]> {
  await using policy = await cohort.loadPolicy("folder", {
    ...{ device: "cpu", dtype: "bfloat16", lora: { r: 8, targetModules: ["q_proj"], bias: "none" } },
    ppo: { klPenalty: "full" },
    vision: { tower: "frozen", minPixels: 1, maxPixels: 2, videoFrames: 2, videoFps: 1 },
  });
  const onToken = ({ text }: cohort.SampledToken) => text;
  const samples = await policy.sample([chat, "text"], { n: 2, maxTokens: 4, stopStrings: ["."], signal, onToken });
  const rows = samples.flat().map(({ tokens, logprobs }) => ({ prompt: chat, tokens, oldLogprobs: logprobs }));
  const logprobs: number[][] = await policy.logprobs(rows, { temperature: 1 });
  const { loss } = await policy.forwardBackward(rows.map((row) => ({ ...row, advantage: 1 })));
  const { gradNorm, applied } = await policy.step({ learningRate: 1e-6 });
  const metrics: Record<string, number> = await policy.ppoStep([{ prompt: "text", tokens: [1], score: 1, mask: [1] }]);
  await policy.save("folder", { dtype: "float16", merged: true });
  await policy.close();
  return [applied, loss, gradNorm, ...logprobs.flat(), ...Object.values(metrics)];
}

export const tool: cohort.Tool = { name: "add", run: (args, { row, options }) => [args, row, options] };
export const start = (): cohort.StartResult<number> => ({ observation: "Go.", state: 0 });
export const step = ({ state, calls, isCut }: cohort.StepInput<number>): cohort.StepResult<number> => ({
  state: state + calls.length,
  done: isCut === true,
});

export async function play(): Promise<[cohort.ChatMessage[], number, boolean]> {
  await using game = await cohort.openEnvironment("game.js", { options: {}, timeout: 1, workers: 1 });
  const { state } = await game.start({});
  const stepped = await game.step({}, { state, text: "", turn: 1, calls: [{ name: "add", arguments: {} }] });
  return [stepped.messages, stepped.reward, stepped.done];
}

export const errors: Error[] = (
  ["BAD_OPTION", "BAD_DATA", "BAD_MODEL", "BAD_REWARD", "BAD_CHECKPOINT", "RUN_FAILED", "CLOSED"] as const
).map((code) => new cohort.CohortError(code, "message"));
