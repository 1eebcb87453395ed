// How many calls of a reward may wait on a server at once. Nothing says what the server can take, so this finds out as
// TCP does: the limit doubles with each round of quick answers, and halves when one is slow or fails.

import { subscribe } from "node:diagnostics_channel";

const MOST_CALLS = 256;
/** As shares of the timeout. Doubling the queue at a server must not make its calls time out. */
const QUICK = 1 / 4;
const SLOW = 1 / 2;

export class NetworkLimit {
  private limit: number;
  /** Above this, the limit grows by only one a round. */
  private threshold = MOST_CALLS;

  constructor(private readonly least: number) {
    this.limit = least;
  }

  /** The limit after a call that took this share of its timeout. */
  after(share: number, hasFailed: boolean): number {
    if (hasFailed || share > SLOW) this.limit = this.threshold = Math.max(this.least, this.limit / 2);
    else if (share < QUICK && this.limit < MOST_CALLS) this.limit += this.limit < this.threshold ? 1 : 1 / this.limit;
    return Math.floor(this.limit);
  }
}

/**
 * Returns a function that says whether this process has since used the network, and started no program. A call that
 * waits for a compiler looks the same to the pool, but hundreds of those would swamp the machine.
 */
export function watchNetworkUse(): () => boolean {
  const seen = new Set<string | symbol>();
  for (const channel of ["undici:request:create", "http.client.request.start", "net.client.socket", "child_process"])
    subscribe(channel, (_, name) => seen.add(name));
  return () => seen.size > 0 && !seen.has("child_process");
}
