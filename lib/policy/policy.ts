// The one policy, in token ids, on one rank or many. `train()` and `loadPolicy()` both run on this class.
//
// Every rank makes the same calls with the same arguments. The work is divided, and every rank gets the whole result.

import type {
  EngineLimits,
  HeldBytes,
  Part,
  Region,
  StepResult,
  StepSettings,
  TokenScores,
  WorkPlan,
} from "../../bindings/types.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { onAbortDuring } from "../common/deferred.js";
import { badOption } from "../common/errors.js";
import { at } from "../common/values.js";
import { balanceByLocality, balanceByTokens, keepingGroups, partsToSample } from "../distributed/load-balance.js";
import type { ProcessGroup, World } from "../distributed/world.js";
import { withEos } from "../models/chat-setup.js";
import type { ModelFolder } from "../models/folder.js";
import { type SaveDtype, saveMerged, saveModel } from "../models/save.js";
import { routeShapeOf, withBalancing } from "./balancing.js";
import type { RowLoss, TokenRow, TrainingRow } from "./batch.js";
import { branchWeigher, joinFloats, joinLosses, joinScores, overBranches } from "./branches.js";
import { Engine, type GroupRequest, type SampleSettings } from "./engine.js";
import type { Hardware } from "./hardware.js";
import { type Loss, lossSettingsOf, rowsWithGradient } from "./loss.js";
import type { Responder, SampledRow, TokenListener } from "./rows-in-flight.js";

export interface PolicySetup {
  model: ModelFolder;
  tokenizer: Tokenizer;
  hardware: Hardware;
  plan: WorkPlan;
  world: World;
  trains: boolean;
  offload?: boolean;
  float32Head?: boolean;
  tf32?: boolean;
}

export interface StartingWeights {
  /** Of a new adapter or value head. */
  seed?: number;
  /** Keeps a frozen copy of the model as it starts. */
  withReference?: boolean;
  /** A checkpoint of the model, to read the weights from. */
  saved?: ModelFolder;
}

/** One prompt to sample a group of completions from. */
export interface GroupPrompt extends Pick<TokenRow, "prompt" | "pictures">, Pick<GroupRequest, "key" | "endOfTurn"> {
  /** Makes the completions episodes. It is called once for each that this rank samples. */
  responder?(): Responder;
  listeners?: readonly TokenListener[];
}

/** The completions of one group that this rank samples. Each settles as soon as it has finished. */
export interface SampledPart {
  group: number;
  rows: Promise<SampledRow>[];
}

/** Reads or writes the regions of one part of the model's state. */
export type MovePart = (part: Part, regions: Region[]) => Promise<void>;

export type OptimizerSettings = Omit<StepSettings, "step">;

export class TokenPolicy {
  /** Updates that were applied, which is Adam's step count, and those skipped for a gradient that was not finite. */
  updates = 0;
  skippedUpdates = 0;
  /** It changes only when memory runs out. */
  plan: WorkPlan;
  readonly world: World;
  private isMidStep = false;

  private constructor(
    /** This rank's own. */
    readonly engine: Engine,
    { world, plan }: PolicySetup,
    /** Trainers and dedicated samplers together, if there are any of the latter. */
    private readonly everyone: ProcessGroup | undefined,
  ) {
    this.world = world;
    this.plan = plan;
  }

  static async open(setup: PolicySetup, { seed, withReference, saved }: StartingWeights = {}): Promise<TokenPolicy> {
    const { model, tokenizer, hardware, plan, world, float32Head = false, tf32 = false } = setup;
    const { comm, trainers } = world;
    const group = await comm.processGroup(trainers, hardware.device);
    const everyone = trainers < comm.size ? await comm.processGroup(comm.size, hardware.device) : undefined;
    const isTrainer = world.trainerIndex !== undefined;
    const roles = { trains: setup.trains && isTrainer, offload: Boolean(setup.offload) && isTrainer };
    const engine = await Engine.open(model, tokenizer, plan, { ...hardware, ...roles, float32Head, tf32 }, group);
    try {
      if (withReference && isTrainer) await engine.loadReference();
      await engine.load(seed, saved);
      return new TokenPolicy(engine, setup, everyone);
    } catch (error) {
      await engine.close();
      throw error;
    }
  }

  /** Starts this rank's share of `n` completions for each prompt. It does not wait, so that scoring can overlap. */
  async sample(
    prompts: readonly GroupPrompt[],
    { n, ...settings }: SampleSettings & { n: number },
    signal?: AbortSignal,
  ): Promise<SampledPart[]> {
    const { samplers, samplerIndex } = this.world;
    if (samplerIndex === undefined) return [];
    const parts = partsToSample(prompts.length, n, samplers, samplerIndex);
    const visuals = await Promise.all(parts.map(({ group }) => at(prompts, group).pictures?.load()));
    const requests = parts.map((part, index) => {
      const { responder, ...prompt } = at(prompts, part.group);
      const responders = responder && Array.from({ length: part.size }, responder);
      return { ...prompt, ...part, visuals: visuals[index], responders };
    });
    // A sampler with no share still takes part: the others may need its shards of the weights.
    return this.engine.sample(requests, settings, signal).map((rows, index) => ({ ...at(parts, index), rows }));
  }

  /** Each token's log-prob, entropy and value, under the policy or under its reference. */
  forward(rows: readonly TokenRow[], temperature: number, reference = false): Promise<TokenScores[]> {
    const score = (share: TokenRow[]) => this.engine.score(share, temperature, reference);
    return overBranches(rows, (all) => this.divide(all, this.balancerFor(all), score), joinScores);
  }

  /** For each token, the KL divergence from the reference over the whole vocabulary. */
  divergences(rows: readonly TokenRow[], temperature: number): Promise<Float32Array[]> {
    const measure = (share: TokenRow[]) => this.engine.divergences(share, temperature);
    return overBranches(rows, (all) => this.divide(all, this.balancerFor(all), measure), joinFloats);
  }

  /** Accumulates the gradient of the loss. A row that could add nothing is not computed, and has no result. */
  async forwardBackward(
    rows: readonly TrainingRow[],
    loss: Loss,
    { dropoutSeed = 0, computesAll = false } = {},
  ): Promise<(RowLoss | undefined)[]> {
    const settings = lossSettingsOf(loss);
    const balancingWeight = this.balancingWeightOf(loss);
    const worked = computesAll || balancingWeight > 0 ? rows : rowsWithGradient(rows, settings);
    const compute = async (split: readonly TrainingRow[]) => {
      const all =
        balancingWeight > 0
          ? withBalancing(await this.withRoutes(split), this.engine.model.spec, balancingWeight)
          : split;
      const balance = this.balancerFor(all, this.plan.keptTokens > 0);
      return this.divide(all, settings.tokenWeightSpan > 0 ? keepingGroups(balance) : balance, (share) =>
        this.engine.forwardBackward(share, settings, dropoutSeed),
      );
    };
    const results = await overBranches(worked, compute, joinLosses, branchWeigher(settings));
    const resultOf = new Map(worked.map((row, index) => [row, results[index]]));
    return rows.map((row) => resultOf.get(row));
  }

  /** The coefficient of the balancing loss, which is 0 for a dense model. */
  balancingWeightOf({ router_aux_loss_coef: given }: Pick<Loss, "router_aux_loss_coef">): number {
    const { spec, path } = this.engine.model;
    if (routeShapeOf(spec)) return given ?? spec.balancingWeight ?? 0;
    if (given) throw badOption(`router_aux_loss_coef is ${given}, but ${path} has no experts.`);
    return 0;
  }

  async zeroGrad(): Promise<void> {
    if (this.isTrainer) await this.engine.discardGradient();
  }

  /** One AdamW update. Until `syncSamplers`, a signal interrupts nothing: no checkpoint could hold the weights. */
  async step(settings: OptimizerSettings): Promise<StepResult> {
    this.isMidStep = true;
    const own = this.isTrainer ? await this.engine.step({ ...settings, step: this.updates + 1 }) : undefined;
    const result = at(this.everyone ? await this.world.comm.allGather(own) : [own], 0) as StepResult;
    if (result.applied) this.updates++;
    else this.skippedUpdates++;
    return result;
  }

  /** Ends a training step: dedicated samplers get the weights that its updates have led to. */
  async syncSamplers(): Promise<void> {
    if (this.isMidStep && this.everyone) await this.engine.broadcastWeights(this.everyone);
    this.isMidStep = false;
  }

  /** Moves the reference this share of the way to the policy. */
  async mixReference(share: number): Promise<void> {
    if (this.isTrainer) await this.engine.mixReference(share);
  }

  /** Allocates all that training needs, and says what rank 0 holds. */
  async reserve(): Promise<HeldBytes> {
    return at(await this.world.comm.allGather(await this.engine.reserve()), 0);
  }

  /** Takes note of the limits that any rank's engine has had to lower, so that all ranks keep one plan. */
  async updatePlan(): Promise<void> {
    const all = await this.world.comm.allGather(await this.engine.limits());
    const least = (name: Exclude<keyof EngineLimits, "recompute" | "gatherForSampling">) =>
      Math.min(...all.map((limits) => limits[name]));
    this.plan = {
      ...this.plan,
      passTokens: least("passTokens"),
      headSlice: least("headSlice"),
      decodeRows: least("decodeRows"),
      cacheTokens: least("cacheTokens"),
      prefillTokens: least("prefillTokens"),
      keptTokens: least("keptTokens"),
      recompute: all.some((limits) => limits.recompute),
      gatherForSampling: all.every((limits) => limits.gatherForSampling),
    };
  }

  /** For the optimizer's state and the reference. A dedicated sampler holds nothing but the weights. */
  readonly read: MovePart = async (part, regions) => {
    if (this.isTrainer) await this.engine.read(part, regions);
  };

  /** Rank 0 runs `work`, and the other trainers supply their shards whenever it writes. */
  async writing(work: (write: MovePart) => Promise<void>): Promise<void> {
    const { world, engine } = this;
    type Order = { part: Part; regions: Region[] } | undefined;
    const broadcast = async (order?: Order) => (await world.comm.allGather(order))[0];
    if (!world.isRankZero) {
      for (let order = await broadcast(); order; order = await broadcast())
        if (this.isTrainer) await engine.write(order.part, order.regions);
    }
    const write: MovePart = (part, regions) => broadcast({ part, regions }).then(() => engine.write(part, regions));
    await world.onRankZero(() => work(write).finally(() => broadcast()));
  }

  /** Writes a folder that transformers loads, or PEFT for an adapter that is not `merged`. */
  save(folder: string, { dtype, merged, eos }: { dtype: SaveDtype; merged?: boolean; eos?: number }): Promise<void> {
    const model = withEos(this.engine.model, eos);
    const [save, part] = merged && model.adapter ? [saveMerged, "merged" as const] : [saveModel, "weights" as const];
    return this.writing((write) => save(model, folder, dtype, (regions) => write(part, regions)));
  }

  close(): Promise<void> {
    return this.engine.close();
  }

  private get isTrainer(): boolean {
    return this.world.trainerIndex !== undefined;
  }

  /** Rows that lack routes take a forward pass to get them. */
  private async withRoutes<Row extends TokenRow>(rows: readonly Row[]): Promise<readonly Row[]> {
    const lacking = rows.filter(({ routes, promptRoutes, tokens }) => !promptRoutes || (!routes && tokens.length > 0));
    if (lacking.length === 0) return rows;
    const found = await this.divide(lacking, this.balancerFor(lacking), (share) => this.engine.route(share));
    const routesOf = new Map(lacking.map((row, index) => [row, found[index]]));
    return rows.map((row) => ({ ...row, ...routesOf.get(row) }));
  }

  /** The rank that sampled a row has the features of its pictures, and may have its activations. */
  private balancerFor(rows: readonly TokenRow[], usesActivations = false) {
    const gains = !this.everyone && (usesActivations || rows.some(({ pictures }) => pictures));
    return gains && rows.every(({ sampledBy }) => sampledBy !== undefined) ? balanceByLocality : balanceByTokens;
  }

  /** Gives each trainer about as much work. */
  private divide<Row extends TokenRow, Result>(
    rows: readonly Row[],
    balance: (rows: readonly Row[], ranks: number) => Row[][],
    work: (share: Row[]) => Promise<Result[]>,
  ): Promise<Result[]> {
    const world = this.isMidStep ? this.world.uninterruptible() : this.world;
    return world.mapShares(rows, balance(rows, world.trainers), world.trainerIndex, (share) => {
      const mine = work(share);
      // A large step can outlast the time that a scheduler gives between SIGTERM and SIGKILL.
      onAbortDuring(mine, world.signal, () => this.engine.interrupt());
      return mine;
    });
  }
}

/** The calls that a policy in other processes can take too. */
export type PolicyMethods = Pick<
  TokenPolicy,
  "updates" | "sample" | "forward" | "divergences" | "forwardBackward" | "zeroGrad" | "step" | "save" | "close"
>;
