// Gathers the turns of one rollout into branches. A turn whose prompt begins with all the ids of a branch continues it,
// and any other starts a new one. So each sampled token is trained on once, after exactly the ids that it was drawn from.
import { createHash } from "node:crypto";
import type { Visuals } from "../../../bindings/types.js";
import { concatenate } from "../../policy/batch.js";
import type { Branch } from "../../policy/branches.js";
import { joinPieces, joinRoutes, type Piece, type SampledRow } from "../../policy/rows-in-flight.js";

interface Growing extends Omit<Branch, "length"> {
  pieces: Piece[];
  /** Its prompt and its pieces. */
  ids: Int32Array;
}

const bytesOf = (ids: Int32Array) => Buffer.from(ids.buffer, ids.byteOffset, ids.byteLength);
const picturesIn = (visuals: Visuals | undefined) => visuals?.pictures.map(({ key }) => key).join() ?? "";

export function promptKey(prompt: Int32Array, visuals: Visuals | undefined): string {
  return createHash("sha256").update(bytesOf(prompt)).update(picturesIn(visuals)).digest("base64");
}

export class Trajectory {
  private readonly branches: Growing[] = [];

  add(prompt: Int32Array, visuals: Visuals | undefined, turn: SampledRow): void {
    const { promptRoutes } = turn;
    // The engine takes pictures only in a prompt, so a new picture starts a branch too.
    const continues = (branch: Growing) =>
      picturesIn(branch.visuals) === picturesIn(visuals) &&
      bytesOf(branch.ids).equals(bytesOf(prompt.subarray(0, branch.ids.length)));
    let branch = this.branches.findLast(continues);
    if (!branch) {
      branch = { key: promptKey(prompt, visuals), prompt, visuals, promptRoutes, pieces: [], ids: prompt };
      this.branches.push(branch);
    }
    const inserted = prompt.subarray(branch.ids.length);
    const zeros = new Float32Array(inserted.length);
    // Earlier tokens keep the routes that they were sampled with.
    const routes = promptRoutes?.subarray((promptRoutes.length / prompt.length) * branch.ids.length);
    branch.pieces.push(
      { tokens: inserted, logprobs: zeros, entropies: zeros, routes, mask: new Uint8Array(inserted.length) },
      { ...turn, mask: new Uint8Array(turn.tokens.length).fill(1) },
    );
    branch.ids = concatenate([prompt, turn.tokens], Int32Array);
  }

  row(): Piece & { branches: Branch[] } {
    return {
      ...joinPieces(this.branches.flatMap((branch) => branch.pieces)),
      branches: this.branches.map(({ key, prompt, visuals, ids, promptRoutes, pieces }) => ({
        key,
        prompt,
        length: ids.length - prompt.length,
        ...(visuals && { visuals }),
        ...(promptRoutes && { promptRoutes, routes: joinRoutes(pieces) }),
      })),
    };
  }
}
