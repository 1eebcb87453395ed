import type { ChatMessage, Prompt, ToolCall } from "./messages.js";

/** Text, chat messages, or token ids. Ids are used exactly as they are. */
export type PolicyPrompt = Prompt | ArrayLike<number>;

export interface PolicyOptions {
  /** Branch, tag or commit of a hub model. */
  revision?: string;
  device?: "auto" | "cpu" | "cuda" | "mps";
  dtype?: "auto" | "float32" | "bfloat16";
  threads?: number;
  /** GiB to plan for. */
  memoryLimit?: number;
  /** Samples are served between the passes of other calls, so shorter passes make them wait less. */
  maxTokensPerPass?: number;
  /** Keeps a frozen copy of the model as it is loaded, for KL penalties. A new adapter has one anyway: its base. */
  reference?: boolean;
  /** Above 1, the model is in that many child processes, one for each GPU, and every call is divided among them. */
  processes?: number;
  /** Each is as the training option of that name. */
  zeroStage?: 0 | 1 | 2 | 3;
  offload?: boolean;
  /** Train a new adapter on the frozen model. Adapters in one process share one copy of a base. */
  lora?: LoraOptions;
  /** A saved PEFT adapter to put on the model, whatever base it names. */
  adapter?: string;
  /** Each is as the training option of that name. */
  loadIn4bit?: boolean;
  useBnbNestedQuant?: boolean;
  chatTemplatePath?: string;
  chatTemplateKwargs?: Record<string, unknown>;
  eosToken?: string;
  /** Gives the model a value head and a reference, for `ppoStep`. */
  ppo?: PpoOptions;
  /** For a model that takes images and video. Each is as the training option of that name. */
  vision?: {
    tower?: "frozen" | "trained";
    minPixels?: number;
    maxPixels?: number;
    videoFrames?: number;
    videoFps?: number;
  };
}

export interface LoraOptions {
  /** 8 by default. */
  r?: number;
  /** 8 by default. */
  alpha?: number;
  /** 0 by default. It acts only in `forwardBackward`. */
  dropout?: number;
  /** Ends of module paths, or "all-linear". By default q_proj, v_proj and DeltaNet's in_proj_qkv, or GPT-2's c_attn. */
  targetModules?: readonly string[];
  /** For experts: mlp.experts.gate_up_proj, mlp.experts.down_proj or both. */
  targetParameters?: readonly string[];
  bias?: "none" | "all" | "lora_only";
  rslora?: boolean;
  /** Of the adapter's starting values and its dropout; 0 by default. */
  seed?: number;
}

/** Each is as the training option of that name, with its default under `--algorithm ppo`. */
export interface PpoOptions {
  miniBatchSize?: number;
  gradientAccumulationSteps?: number;
  ppoEpochs?: number;
  initKlCoef?: number;
  adapKlCtrl?: boolean;
  target?: number;
  horizon?: number;
  klPenalty?: "kl" | "abs" | "mse" | "full";
  gamma?: number;
  lam?: number;
  cliprange?: number;
  cliprangeValue?: number;
  vfCoef?: number;
  ratioThreshold?: number;
  earlyStopping?: boolean;
  targetKl?: number;
  whitenRewards?: boolean;
  useScoreScaling?: boolean;
  useScoreNorm?: boolean;
  scoreClip?: number;
  /** Of a new value head and the order of mini-batches; 0 by default. That of `lora` takes its place. */
  seed?: number;
}

/** For prompts that are messages. A row that is scored or trained on needs those that it was sampled with. */
export interface ChatOptions {
  /** To show the model: each with a name and a JSON schema, in OpenAI's wrapper or without. */
  tools?: readonly object[];
  /** Variables for the chat template. They win over those given at loading. */
  chatTemplateKwargs?: Record<string, unknown>;
}

export interface SampleOptions extends ChatOptions {
  /** Completions for each prompt; 1 by default. */
  n?: number;
  /** 512 by default. A completion also ends where the model's context does. */
  maxTokens?: number;
  /** 1 by default; 0 is greedy. */
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repetitionPenalty?: number;
  /** For a model with experts: gives each sample its `routes`. */
  recordRoutes?: boolean;
  /** A completion ends with the token that completes one of these. */
  stopStrings?: readonly string[];
  /** The same seed, prompts and weights give the same completions. Random by default. */
  seed?: number;
  /** Aborting drops this call's rows, and it rejects with the signal's reason. */
  signal?: AbortSignal;
  /** Called with each token as it is drawn. If it throws or rejects, the call ends with that error. A promise is waited for. */
  onToken?: (token: SampledToken) => void;
}

export interface SampledToken {
  /** The index of the prompt, and of the completion among its `n`. */
  prompt: number;
  sample: number;
  token: number;
  /** What the token adds to the completion's text: nothing while a character is incomplete. */
  text: string;
}

/** The experts that a prompt's and a completion's tokens used, in a form that only their own model reads. */
export interface SampledRoutes {
  prompt: Uint8Array;
  tokens: Uint8Array;
}

export interface Sample {
  /** Decoded without special tokens. */
  text: string;
  /** With the EOS that ended the completion, if one did. */
  tokens: number[];
  /** Over the whole vocabulary at the temperature (1 when greedy), before any filter or penalty. */
  logprobs: number[];
  finishReason: "stop" | "length";
  /** With `recordRoutes`, if the model has experts. */
  routes?: SampledRoutes;
}

export interface CompletionRow extends ChatOptions {
  prompt: PolicyPrompt;
  tokens: ArrayLike<number>;
  /** Those of its sample, which the policy then takes again. */
  routes?: SampledRoutes;
}

export interface MaskedRow extends CompletionRow {
  /** 0 for a token that carries no loss, such as a tool's reply, and otherwise 1. */
  mask?: ArrayLike<number>;
}

/** Each list of log-probs is given for all rows of a call or for none. */
export interface AdvantageRow extends MaskedRow {
  /** One for the row, or one for each token. Every loss but nll needs it. */
  advantage?: number | ArrayLike<number>;
  /** Multiplies the loss of each token. By default it is the normaliser of `lossType`, over the call's rows. */
  weight?: number;
  /** The sample's `logprobs`, if the weights have changed since. */
  oldLogprobs?: ArrayLike<number>;
  /** For `beta`. Without them, the policy's own reference is asked. */
  referenceLogprobs?: ArrayLike<number>;
  /** For `vllmImportanceSamplingCorrection`: as another sampler reported them. */
  samplerLogprobs?: ArrayLike<number>;
}

export interface PpoRow extends MaskedRow {
  /** The reward of the whole completion. */
  score: number;
}

/** Here `learningRate` is 1.41e-5 by default, and `maxGradNorm` 0. */
export interface PpoStepOptions extends Partial<StepOptions> {
  /** That of the samples; 1 by default. */
  temperature?: number;
}

/** Each is as the training option of that name, with its default. */
export interface LossOptions {
  /** dapo by default, which is a mean over the call's tokens. nll is the mean negative log-likelihood. */
  lossType?: "dapo" | "grpo" | "bnpo" | "dr_grpo" | "cispo" | "sapo" | "luspo" | "vespo" | "group" | "nll";
  /** sequence is GSPO's mean log-ratio, and sequence_sum is RLOO's ratio of whole completions. */
  importanceSamplingLevel?: "token" | "sequence" | "sequence_sum";
  /** Weight of the KL penalty to the reference. */
  beta?: number;
  useBiasCorrectionKl?: boolean;
  entropyCoef?: number;
  routerAuxLossCoef?: number;
  delta?: number;
  offPolicyMaskThreshold?: number;
  /** Rows with equal prompts are a group. */
  tokenWeightSpan?: number;
  /** What dr_grpo divides by; 512 by default. */
  maxCompletionLength?: number;
  sapoTemperaturePos?: number;
  sapoTemperatureNeg?: number;
  vespoKPos?: number;
  vespoKNeg?: number;
  vespoLambdaPos?: number;
  vespoLambdaNeg?: number;
  vllmImportanceSamplingCorrection?: boolean;
  vllmImportanceSamplingMode?: "sequence_mask" | "sequence_truncate" | "token_mask" | "token_truncate";
  vllmImportanceSamplingClipMin?: number | null;
  vllmImportanceSamplingClipMax?: number | null;
  /** That of the samples; 1 by default. */
  temperature?: number;
  /** The probability ratio is clipped to [1 - epsilon, 1 + epsilonHigh]. 0.2 by default. */
  epsilon?: number;
  /** `epsilon` by default. For cispo it is the cap itself, 5 by default. */
  epsilonHigh?: number;
}

export interface StepOptions {
  learningRate: number;
  /** 0.9 by default. */
  beta1?: number;
  /** 0.999 by default. */
  beta2?: number;
  /** 1e-8 by default. */
  epsilon?: number;
  /** 0 by default. Biases and norms have none. */
  weightDecay?: number;
  /** 1 by default; 0 is no clipping. */
  maxGradNorm?: number;
}

/**
 * A loss of your own. It gets each row's log-probs, and gives the loss's derivative with respect to each of them. The
 * derivatives of masked tokens are not read.
 */
export type CustomLoss = (logprobs: number[][]) => CustomLossResult | Promise<CustomLossResult>;

export interface CustomLossResult {
  gradients: readonly ArrayLike<number>[];
  /** Only passed on to the caller. */
  loss?: number;
}

export interface PolicyTokenizer {
  /** With no special tokens added. Those that the text spells out become their ids. */
  encode(text: string): Promise<number[]>;
  /** Special tokens are left out, unless `skipSpecialTokens` is false. */
  decode(tokens: ArrayLike<number>, options?: { skipSpecialTokens?: boolean }): Promise<string>;
  readonly eosTokenId: number | undefined;
}

export interface RenderedTokens {
  tokens: number[];
  /** The template has opened the thinking of the turn that follows. Pass it on to `parse`. */
  startsInThinking: boolean;
}

/** The chat template in token ids, as training applies it. A chat only ever grows: a prompt, a turn, a reply, a turn. */
export interface PolicyRenderer {
  /** The messages, up to where the assistant writes. */
  prompt(messages: readonly ChatMessage[]): Promise<RenderedTokens>;
  /** What goes between a sampled `turn` and the next one: these messages, such as the results of tools. */
  reply(turn: ArrayLike<number>, messages: readonly ChatMessage[]): Promise<RenderedTokens>;
  /** A sampled turn as its thinking, the rest of its text, and its tool calls. */
  parse(
    turn: ArrayLike<number>,
    options?: { startsInThinking?: boolean },
  ): Promise<{ text: string; thinking: string; reply: string; calls: ToolCall[] }>;
  /** A whole chat as a row for the nll loss, masked to the assistant's turns. */
  example(messages: readonly ChatMessage[]): Promise<{ prompt: number[]; tokens: number[]; mask: number[] }>;
}

/** A reward's model. Calls of `sample` that overlap are decoded in one batch. */
export interface FrozenModel extends Pick<Policy, "sample" | "logprobs"> {
  /** Only for a sequence classifier, which has no other use: its one output for each whole text or conversation. */
  score(texts: readonly Prompt[]): Promise<number[]>;
}

/**
 * A model in memory. Calls may overlap, and none blocks the event loop.
 * They act in the order in which they were made, except that `sample` waits only for an earlier `step`.
 */
export interface Policy extends AsyncDisposable {
  readonly tokenizer: PolicyTokenizer;
  renderer(options?: ChatOptions): PolicyRenderer;
  /** For each prompt, a list of `n` completions. */
  sample(prompts: readonly PolicyPrompt[], options?: SampleOptions): Promise<Sample[][]>;
  /** For each row, the log-prob of each of its tokens, under the policy or under its `reference`. */
  logprobs(
    rows: readonly CompletionRow[],
    options?: { temperature?: number; reference?: boolean },
  ): Promise<number[][]>;
  /** Adds the gradient of a loss to what has accumulated since the last step. */
  forwardBackward(rows: readonly AdvantageRow[], options?: LossOptions): Promise<{ loss: number }>;
  /** The same for a loss of your own. It takes one more forward pass. */
  forwardBackwardCustom(
    rows: readonly MaskedRow[],
    loss: CustomLoss,
    options?: { temperature?: number },
  ): Promise<{ loss: number }>;
  /** One AdamW update. A gradient that is not finite is dropped instead, and `applied` is false. */
  step(options: StepOptions): Promise<{ gradNorm: number; applied: boolean }>;
  /** All the epochs of PPO on these rows, sampled from the current weights. Needs `ppo` at loading. Gives TRL's metrics. */
  ppoStep(rows: readonly PpoRow[], options?: PpoStepOptions): Promise<Record<string, number>>;
  /** Writes the model and tokenizer as Hugging Face loads them. Of an adapter it writes only that, unless `merged`. */
  save(folder: string, options?: { dtype?: "float32" | "bfloat16" | "float16"; merged?: boolean }): Promise<void>;
  /** Writes all that training needs to resume: float32 weights, AdamW's state, and PPO's. It replaces an earlier state. */
  saveState(folder: string): Promise<void>;
  /** Reads what `saveState` wrote for this model, or a run's checkpoint. Any accumulated gradient is dropped. */
  loadState(folder: string): Promise<void>;
  close(): Promise<void>;
}
