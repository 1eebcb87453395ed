// The rows that the sampler is working on, each with its promise and, for an episode, the turns that it has had.
import type { Completion, NativeEngine, Routes, TokenScores } from "../../bindings/types.js";
import { type Deferred, defer } from "../common/deferred.js";
import { at } from "../common/values.js";
import { concatenate } from "./batch.js";
import { joinScores } from "./branches.js";

export interface SampledRow extends TokenScores, Routes {
  tokens: Int32Array;
  finishReason: "stop" | "length";
  /** For an episode: 1 where a token was sampled, and 0 where it was inserted. Those have scores of 0. */
  mask?: Uint8Array;
}

/** Gives the tokens to insert after a turn, at most `room` of them, or nothing to end the episode. */
export type Responder = (turn: SampledRow, room: number) => Promise<Int32Array | undefined>;

export interface TokenListener {
  add(token: number, isLast: boolean): void;
}

/** A turn of an episode, or the tokens that were inserted before one. */
export type Piece = Omit<SampledRow, "finishReason"> & { mask: Uint8Array };

interface Row extends Deferred<SampledRow> {
  respond: Responder | undefined;
  listener: TokenListener | undefined;
  pieces: Piece[];
  /** Tokens that the row may still grow by. */
  left: number;
}

export function joinPieces(pieces: readonly Piece[]): Piece {
  const tokens = pieces.map((piece) => piece.tokens);
  const masks = pieces.map((piece) => piece.mask);
  return { tokens: concatenate(tokens, Int32Array), ...joinScores(pieces), mask: concatenate(masks, Uint8Array) };
}

export function joinRoutes(pieces: readonly Piece[]): Uint8Array {
  const all = pieces.flatMap(({ routes }) => routes ?? []);
  return concatenate(all, Uint8Array);
}

function joined({ pieces }: Row, { finishReason, routes }: SampledRow): SampledRow {
  return {
    ...joinPieces(pieces),
    // A turn has the routes of the reply before it too.
    ...(routes && { routes: joinRoutes(pieces), promptRoutes: pieces[0]?.promptRoutes }),
    finishReason,
  };
}

export class RowsInFlight {
  /** By request, and then by member. */
  private readonly rows = new Map<number, Map<number, Row>>();

  constructor(
    private readonly sampler: Pick<NativeEngine, "reply" | "abort">,
    private readonly onChange: () => void,
  ) {}

  get requests(): number[] {
    return [...this.rows.keys()];
  }

  get isEmpty(): boolean {
    return this.rows.size === 0;
  }

  add(
    request: number,
    member: number,
    maxTokens: number,
    respond: Responder | undefined,
    listener?: TokenListener,
  ): Promise<SampledRow> {
    const row = { ...defer<SampledRow>(), respond, listener, pieces: [], left: maxTokens };
    this.rows.set(request, (this.rows.get(request) ?? new Map()).set(member, row));
    return row.promise;
  }

  receive({ request, member, stopped, isPartial, ...sampled }: Completion): void {
    const row = this.rows.get(request)?.get(member);
    row?.listener?.add(at(sampled.tokens, sampled.tokens.length - 1), !isPartial);
    if (isPartial) return;
    const turn: SampledRow = { ...sampled, finishReason: stopped ? "stop" : "length" };
    if (row?.respond)
      this.continueEpisode(request, member, row, row.respond, turn).catch((error) => this.drop([request], error));
    else this.finish(request, member, turn);
  }

  drop(requests: readonly number[], reason: unknown): void {
    for (const request of requests) {
      const rows = this.rows.get(request);
      if (!rows) continue;
      this.rows.delete(request);
      this.sampler.abort(request);
      for (const row of rows.values()) row.reject(reason);
    }
    this.onChange();
  }

  private async continueEpisode(
    request: number,
    member: number,
    row: Row,
    respond: Responder,
    turn: SampledRow,
  ): Promise<void> {
    row.pieces.push({ ...turn, mask: new Uint8Array(turn.tokens.length).fill(1) });
    row.left -= turn.tokens.length;
    // A reply is of use only if a token can follow it.
    const tokens = await respond(turn, row.left - 1);
    if (!this.rows.has(request)) return;
    this.sampler.reply({ request, member, tokens });
    if (!tokens?.length) return this.finish(request, member, joined(row, turn));
    const zeros = new Float32Array(tokens.length);
    row.pieces.push({ tokens, logprobs: zeros, entropies: zeros, mask: new Uint8Array(tokens.length) });
    row.left -= tokens.length;
  }

  private finish(request: number, member: number, result: SampledRow): void {
    const rows = this.rows.get(request);
    rows?.get(member)?.resolve(result);
    rows?.delete(member);
    if (rows?.size === 0) this.rows.delete(request);
    this.onChange();
  }
}
