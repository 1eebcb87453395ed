// The native engine behind promises, in token ids. It serves one rank; policy.ts joins the ranks.
import type { TrainedSpec } from "../../bindings/model.js";
import type {
  Completion,
  EngineLimits,
  HeldBytes,
  LossSettings,
  NativeEngine,
  Part,
  Placement,
  Region,
  Routes,
  SamplingSettings,
  StepResult,
  StepSettings,
  TimedPhase,
  TokenScores,
  Visuals,
  WorkPlan,
} from "../../bindings/types.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { addon } from "../common/addon.js";
import { onAbortDuring } from "../common/deferred.js";
import { CohortError, messageOf } from "../common/errors.js";
import { startingRegions } from "../models/adapter.js";
import type { ModelFolder } from "../models/folder.js";
import {
  byRow,
  packRows,
  packTargets,
  type RowLoss,
  type TokenRow,
  type TrainingRow,
  unpackLosses,
  unpackScores,
} from "./batch.js";
import { mostTensorBytes } from "./host-limits.js";
import { type Responder, RowsInFlight, type SampledRow, type TokenListener } from "./rows-in-flight.js";

export interface GroupRequest {
  prompt: Int32Array;
  visuals?: Visuals;
  /** Ends a completion, besides the model's own EOS. */
  endOfTurn?: number;
  size: number;
  /** Where in the group these rows start, if other ranks sample the rest. */
  firstMember?: number;
  /** With a row's place in the group and a token's position, this alone decides each draw. */
  key: readonly number[];
  /** One for each row, which makes the rows episodes. */
  responders?: readonly Responder[];
  /** One for each row, called with its tokens as they are drawn. */
  listeners?: readonly TokenListener[];
}

export interface SampleSettings extends SamplingSettings {
  /** A completion also ends where the model's context does. */
  maxTokens: number;
  /** The limit of one turn of an episode. */
  turnTokens?: number;
  /** For rows that will be trained on before the weights change. It needs room in the plan. */
  keepsActivations?: boolean;
  /** Reuses the prefixes of earlier calls. A training rollout must not, since a resumed run starts without them. */
  sharesCache?: boolean;
  /** For a model with experts. One row of each group then has the prompt's routes too. */
  recordsRoutes?: boolean;
}

function explained(cause: unknown): CohortError {
  if (cause instanceof CohortError) return cause;
  const isMistake = cause instanceof RangeError || cause instanceof TypeError;
  return new CohortError(isMistake ? "BAD_OPTION" : "RUN_FAILED", messageOf(cause), { cause });
}

function trainedSpecOf({ spec, adapter, trainsTower = false, hasValueHead }: ModelFolder): TrainedSpec {
  const tower = spec.tower && { ...spec.tower, trained: trainsTower, adapter: adapter?.towerSpec };
  return { ...spec, adapter: adapter?.spec, tower, valueHead: hasValueHead };
}

export class Engine {
  /** Names the kernels that run on this machine. */
  kernels = "";
  /** Tokens that have gone backward, and those of them whose forward pass was the sampler's. */
  trainedTokens = { all: 0, reused: 0 };
  private readonly native: NativeEngine;
  private readonly stopTokens: Int32Array;
  private readonly sampling: RowsInFlight;
  private requestCount = 0;
  private callsInFlight = 0;
  private hasTokenBytes = false;
  private closing: Promise<void> | undefined;

  private constructor(
    readonly model: ModelFolder,
    readonly tokenizer: Tokenizer,
    threads: number,
    /** A frozen model may be given rows that another has sampled, so it ignores their routes. */
    private readonly replaysRoutes: boolean,
  ) {
    this.native = new (addon().Engine)(threads, (event) => this.receive(event));
    const abort = (request: number) => this.closing ?? this.native.abort(request);
    this.sampling = new RowsInFlight({ abort, reply: (reply) => this.native.reply(reply) }, () =>
      this.holdProcessIfBusy(),
    );
    this.stopTokens = Int32Array.from([...model.eosTokens, tokenizer.eosTokenId ?? []].flat());
  }

  /** The weights are zero until they are read. With a group of `trainers`, all of them must make the same calls. */
  static async open(
    model: ModelFolder,
    tokenizer: Tokenizer,
    plan: WorkPlan,
    placement: Placement & { threads: number },
    trainers?: object,
  ): Promise<Engine> {
    const hostBytes = mostTensorBytes();
    const engine = new Engine(model, tokenizer, placement.threads, placement.trains);
    try {
      engine.kernels = await engine.call((native) =>
        native.open(trainedSpecOf(model), plan, { ...placement, hostBytes }, trainers),
      );
      return engine;
    } catch (error) {
      await engine.close();
      throw error;
    }
  }

  /** Reads the weights of `model`, which is this engine's own or a checkpoint of it. `seed` draws whatever is new. */
  async load(seed = 0, model = this.model): Promise<void> {
    const { adapter, regions, storedValueHead, carried } = model;
    if (adapter) await this.read("base", regions);
    if (adapter && !adapter.stored) await this.call((native) => native.startAdapter({ seed }));
    const valueHead = this.model.hasValueHead ? storedValueHead : [];
    if (!valueHead) await this.call((native) => native.startValueHead({ seed }));
    await this.read("weights", [
      ...(adapter ? startingRegions(adapter, regions) : regions),
      ...(valueHead ?? []),
      ...(carried?.regions ?? []),
    ]);
  }

  /** Keeps the model as it starts. A new adapter changes nothing yet, so its base serves, and takes no memory. */
  async loadReference(): Promise<void> {
    const { adapter, regions } = this.model;
    if (!adapter || adapter.stored) await this.read("reference", adapter ? startingRegions(adapter, regions) : regions);
  }

  /** One promise for each row of each group, settled as soon as that row finishes. */
  sample(groups: readonly GroupRequest[], settings: SampleSettings, signal?: AbortSignal): Promise<SampledRow>[][] {
    if (settings.stopStrings.length > 0 && !this.hasTokenBytes) {
      const table = this.tokenizer.tokenBytes();
      this.hasTokenBytes = true;
      // If this fails, so does the submission that follows it.
      this.call((native) => native.setTokenBytes(table)).catch(() => {});
    }
    const requests = groups.map(
      ({ prompt, visuals, size, key, firstMember = 0, endOfTurn, responders, listeners }) => ({
        ...settings,
        id: this.requestCount++,
        prompt,
        visuals,
        key,
        firstMember,
        members: size,
        maxTokens: Math.min(settings.maxTokens, this.model.spec.context - prompt.length),
        turnTokens: responders ? (settings.turnTokens ?? settings.maxTokens) : 0,
        stopTokens: Int32Array.from([...this.stopTokens, endOfTurn ?? []].flat()),
        streams: listeners !== undefined,
        keepsActivations: settings.keepsActivations ?? false,
        sharesCache: settings.sharesCache ?? false,
      }),
    );
    const rows = requests.map(({ id, firstMember, members, maxTokens }, group) =>
      Array.from({ length: members }, (_, row) =>
        this.sampling.add(
          id,
          firstMember + row,
          maxTokens,
          groups[group]?.responders?.[row],
          groups[group]?.listeners?.[row],
        ),
      ),
    );
    const drop = (reason: unknown) =>
      this.sampling.drop(
        requests.map(({ id }) => id),
        reason,
      );
    this.call((native) => native.submit({ requests })).catch(drop);
    // It is submitted even if it is aborted already: in a group, the other ranks wait for that.
    onAbortDuring(Promise.allSettled(rows.flat()), signal, () => drop(signal?.reason));
    return rows;
  }

  async score(rows: readonly TokenRow[], temperature: number, reference = false): Promise<TokenScores[]> {
    const batch = await packRows(rows, this.replaysRoutes);
    return unpackScores(await this.call((native) => native.score(batch, { temperature, reference })), batch.offsets);
  }

  /** For each token, the KL divergence from the reference over the whole vocabulary. */
  async divergences(rows: readonly TokenRow[], temperature: number): Promise<Float32Array[]> {
    const batch = await packRows(rows);
    return byRow(await this.call((native) => native.divergences(batch, { temperature })), batch.offsets);
  }

  /** The experts that every token of each row uses. */
  async route(rows: readonly TokenRow[]): Promise<Routes[]> {
    const batch = await packRows(rows);
    const { routes, promptRoutes } = await this.call((native) => native.route(batch));
    return Array.from(batch.promptOfRow, (prompt, row) => ({
      routes: routes[row],
      promptRoutes: promptRoutes[prompt],
    }));
  }

  /** Adds the rows' gradient to what has gathered since the last step. */
  async forwardBackward(rows: readonly TrainingRow[], loss: LossSettings, dropoutSeed = 0): Promise<RowLoss[]> {
    const batch = { ...(await packRows(rows)), ...packTargets(rows, dropoutSeed) };
    const result = await this.call((native) => native.forwardBackward(batch, loss));
    const { all, reused } = this.trainedTokens;
    this.trainedTokens = { all: all + result.tokens, reused: reused + result.reusedTokens };
    return unpackLosses(result, batch.offsets);
  }

  discardGradient(): Promise<void> {
    return this.call((native) => native.discardGradient());
  }

  step(settings: StepSettings): Promise<StepResult> {
    return this.call((native) => native.step(settings));
  }

  /** From now on `score` and `forwardBackward` skip their remaining passes, and their results mean nothing. */
  interrupt(): void {
    if (!this.closing) this.native.interrupt();
  }

  /** Allocates all that training needs. */
  reserve(): Promise<HeldBytes> {
    return this.call((native) => native.reserve());
  }

  /** The plan's, unless memory has run out. */
  limits(): Promise<EngineLimits> {
    return this.call((native) => native.limits());
  }

  /** Copies rank 0's weights to the ranks of `everyone` that only sample. */
  broadcastWeights(everyone: object): Promise<void> {
    return this.call((native) => native.broadcastWeights(everyone));
  }

  /** Moves the reference model this share of the way to the policy. */
  mixReference(share: number): Promise<void> {
    return this.call((native) => native.mixReference({ share }));
  }

  read(part: Part, regions: Region[]): Promise<void> {
    return this.call((native) => native.read({ part, regions }));
  }

  write(part: Part, regions: Region[]): Promise<void> {
    return this.call((native) => native.write({ part, regions }));
  }

  startProfile(): Promise<void> {
    return this.call((native) => native.startProfile());
  }

  /** The phases that have ended since the last call. */
  takeProfile(): Promise<TimedPhase[]> {
    return this.call((native) => native.takeProfile());
  }

  /** Rejects the rows still being sampled, lets other calls finish, and gives the memory back. */
  close(): Promise<void> {
    if (!this.closing) {
      this.sampling.drop(
        this.sampling.requests,
        new CohortError("CLOSED", "The policy was closed while it was sampling."),
      );
      this.closing = this.call((native) => native.unload()).finally(() => this.native.close());
    }
    return this.closing;
  }

  private async call<T>(work: (native: NativeEngine) => Promise<T>): Promise<T> {
    if (this.closing) throw new CohortError("CLOSED", "The policy is closed.");
    this.callsInFlight++;
    this.holdProcessIfBusy();
    try {
      return await work(this.native);
    } catch (error) {
      throw explained(error);
    } finally {
      this.callsInFlight--;
      this.holdProcessIfBusy();
    }
  }

  private holdProcessIfBusy(): void {
    this.native.keepAlive(this.callsInFlight > 0 || !this.sampling.isEmpty);
  }

  private receive(event: Completion[] | Error): void {
    if (Array.isArray(event)) for (const completion of event) this.sampling.receive(completion);
    else this.sampling.drop(this.sampling.requests, explained(event));
  }
}
