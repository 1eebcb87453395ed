import { CohortError, messageOf } from "../../lib/shared/errors.js";
import { TRL_MICRO_BATCHES } from "./options.js";
import { type Job, runTrl, type TrlSettings } from "./sides.js";
import { summarize } from "./summary.js";

export interface Trial {
  settings: TrlSettings;
  secondsPerSampledToken?: number;
  failure?: string;
}

export function describeSettings({ microBatch, continuousBatching }: TrlSettings): string {
  return `micro-batch ${microBatch}, ${continuousBatching ? "continuous batching" : "plain generate"}`;
}

function attempt(job: Job, settings: TrlSettings, say: (line: string) => void): Trial {
  try {
    const { secondsPerSampledToken, secondsPerStep } = summarize([runTrl({ ...job, steps: 2 }, settings)]);
    say(`Tuning TRL, ${describeSettings(settings)}: ${secondsPerStep.median.toPrecision(3)} s a step`);
    return { settings, secondsPerSampledToken };
  } catch (error) {
    say(`Tuning TRL, ${describeSettings(settings)}: failed, passed over\n${messageOf(error)}`);
    return { settings, failure: messageOf(error) };
  }
}

function fastest(trials: Trial[]): TrlSettings {
  const [best] = trials
    .flatMap(({ settings, secondsPerSampledToken: cost }) => (cost === undefined ? [] : [{ settings, cost }]))
    .sort((a, b) => a.cost - b.cost);
  if (!best) throw new CohortError("RUN_FAILED", "TRL failed with every micro-batch size; the reasons are above.");
  return best.settings;
}

/** The micro-batch size affects only the update and the sampler only sampling, so they are chosen one after the other. */
export function tuneTrl(job: Job, say: (line: string) => void): { settings: TrlSettings; trials: Trial[] } {
  const trials = TRL_MICRO_BATCHES.map((microBatch) => attempt(job, { microBatch, continuousBatching: false }, say));
  trials.push(attempt(job, { ...fastest(trials), continuousBatching: true }, say));
  return { settings: fastest(trials), trials };
}
