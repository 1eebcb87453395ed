// Chooses how much the engine takes on at once, from the memory there is.
import type { ModelSpec, WorkPlan } from "../../bindings/types.js";
import { CohortError } from "../shared/errors.js";
import { formatBytes } from "../shared/units.js";
import type { Hardware } from "./hardware.js";

export interface Workload {
  spec: ModelSpec;
  parameters: number;
  trains: boolean;
  hasReference: boolean;
  longestPrompt: number;
  longestCompletion: number;
  groupSize: number;
}

/** What the user has fixed; null leaves it to the plan. */
export interface PlanOptions {
  gradient_checkpointing: boolean | null;
  max_tokens_per_pass: number | null;
  max_decode_rows: number | null;
  processes: number;
  sampler_processes: number;
  zero_stage: number | null;
  offload: boolean;
  ds3_gather_for_generation: boolean | null;
  cast_lm_head_to_fp32: boolean;
}

const ONE_PROCESS: PlanOptions = {
  gradient_checkpointing: null,
  max_tokens_per_pass: null,
  max_decode_rows: null,
  processes: 1,
  sampler_processes: 0,
  zero_stage: null,
  offload: false,
  ds3_gather_for_generation: null,
  cast_lm_head_to_fp32: false,
};

const FLOAT = 4;
/** Node, libtorch's code and the tokenizer. */
const RUNTIME_BYTES = 450 * 2 ** 20;
/** Products are at full speed well before this many tokens; a longer pass only serves to keep a group whole. */
const AMPLE_PASS_TOKENS = 2048;
const DECODE_ROWS = 256;
const LOGITS_AT_ONCE = 2 ** 25;

function bytesPerToken(spec: ModelSpec) {
  const queries = spec.heads * spec.headSize;
  const keys = spec.keyHeads * spec.headSize;
  const up = spec.mlpWidth * (spec.gatedMlp ? 2 : 1);
  const layer = 2 * spec.width + 2 * queries + 2 * keys + up + (spec.queryKeyNorm ? queries + keys : 0);
  const temporaries = up + spec.mlpWidth + 6 * spec.width;
  return {
    kept: FLOAT * (spec.layers * layer + temporaries),
    recomputed: FLOAT * (spec.layers * spec.width + layer + temporaries),
    cached: FLOAT * spec.layers * 2 * keys,
  };
}

export function planWork(
  work: Workload,
  { memory }: Pick<Hardware, "device" | "dtype" | "memory" | "hostMemory">,
  options = ONE_PROCESS,
): WorkPlan {
  const { spec, longestPrompt } = work;
  const headSlice = Math.max(32, Math.min(512, Math.floor(LOGITS_AT_ONCE / spec.vocabulary)));
  // Training adds a gradient and two moments to the weights.
  const copies = (work.trains ? 4 : 1) + (work.hasReference ? 1 : 0);
  const fixed = RUNTIME_BYTES + FLOAT * (copies * work.parameters + headSlice * spec.vocabulary);
  const room = memory - fixed;

  const perToken = bytesPerToken(spec);
  const longestRow = Math.min(spec.context, longestPrompt + work.longestCompletion);
  const recompute = options.gradient_checkpointing ?? perToken.kept * longestRow > room;
  const passBytes = work.trains && !recompute ? perToken.kept : perToken.recomputed;
  const least = Math.max(work.trains ? passBytes : 0, perToken.cached) * longestRow;
  if (least > room) {
    throw new CohortError(
      "BAD_OPTION",
      `This needs at least ${formatBytes(fixed + least)} of memory, and ${formatBytes(memory)} is available ` +
        `(--memory-limit). ${formatBytes(fixed)} is fixed by the model${work.hasReference ? " and --beta" : ""}; the ` +
        `rest is for one row of ${longestRow} tokens (--max-completion-length, --gradient-checkpointing).`,
    );
  }

  const wanted = Math.max(AMPLE_PASS_TOKENS, longestPrompt + work.groupSize * work.longestCompletion);
  // A prompt is repeated in every pass that its group spills into, so that is worth memory only for long prompts.
  const useful = Math.min(wanted, Math.max(AMPLE_PASS_TOKENS, 16 * longestPrompt));
  return {
    passTokens: options.max_tokens_per_pass ?? Math.max(1, Math.min(useful, Math.floor(room / passBytes))),
    recompute,
    zeroStage: options.zero_stage ?? 0,
    gatherForSampling: options.ds3_gather_for_generation ?? true,
    headSlice,
    decodeRows: options.max_decode_rows ?? Math.min(DECODE_ROWS, headSlice),
    // Sampling and training take turns, so the cache can have most of the room of the passes.
    cacheTokens: Math.floor((0.75 * room) / perToken.cached),
  };
}
