import { setTimeout as sleep } from "node:timers/promises";
import type { Dispatcher } from "undici";
import { codeOf, messageOf } from "../shared/errors.js";
import { proxyAwareAgent } from "../shared/http.js";
import { NetworkError, RefusalError } from "./errors.js";
import type { HubSettings } from "./settings.js";

const maxRedirects = 10;
const firstPauseMs = 250;
const longestPauseMs = 60_000;

export interface HubResponse {
  status: number;
  header(name: string): string | undefined;
  body: AsyncIterable<Buffer>;
}

function asNetworkError(error: unknown): NetworkError {
  return new NetworkError(messageOf(error) || codeOf(error) || "the connection failed");
}

async function* chunksOf(body: Dispatcher.ResponseData["body"]): AsyncIterable<Buffer> {
  try {
    yield* body;
  } catch (error) {
    throw asNetworkError(error);
  }
}

/** HTTP for one call of `resolveModel`. It has its own connections, so the host's global dispatcher is left alone. */
export class HubClient {
  readonly endpoint: string;
  readonly signal: AbortSignal | undefined;
  readonly #token: string | undefined;
  readonly #dispatcher: Dispatcher;

  constructor({ endpoint, token, timeoutMs, proxies }: HubSettings, signal: AbortSignal | undefined) {
    this.endpoint = endpoint;
    this.signal = signal;
    this.#token = token;
    this.#dispatcher = proxyAwareAgent({
      ...proxies,
      connectTimeout: timeoutMs,
      headersTimeout: timeoutMs,
      bodyTimeout: timeoutMs,
    });
  }

  /** Follows redirects by hand, so that the token goes to the hub's own origin only. */
  async get(address: string, headers: Record<string, string> = {}): Promise<HubResponse> {
    let url = new URL(address);
    for (let hop = 0; hop <= maxRedirects; hop++) {
      const isHub = url.origin === new URL(this.endpoint).origin;
      const authorization = isHub && this.#token ? `Bearer ${this.#token}` : undefined;
      const response = await this.#dispatcher
        .request({
          method: "GET",
          origin: url.origin,
          path: url.pathname + url.search,
          signal: this.signal,
          headers: { "user-agent": "cohort-rl", "accept-encoding": "identity", authorization, ...headers },
        })
        .catch((error: unknown) => {
          throw asNetworkError(error);
        });
      const status = response.statusCode;
      const header = (name: string) => response.headers[name]?.toString();
      if (status < 300) return { status, header, body: chunksOf(response.body) };

      await response.body.dump();
      const location = header("location");
      if (status < 400 && location !== undefined && URL.canParse(location, url.href)) url = new URL(location, url);
      else if (isHub && status >= 400 && status < 500 && ![407, 408, 429].includes(status)) {
        throw new RefusalError(status, header("x-error-code"));
      } else throw new NetworkError(`HTTP ${status} from ${url.host}`, Number(header("retry-after")) * 1000 || 0);
    }
    throw new NetworkError("too many redirects");
  }

  /** Runs `attempt` until it gets through, or has failed `attempts` times running without `progress` growing. */
  async retry<T>(attempts: number, attempt: () => Promise<T>, progress = () => 0): Promise<T> {
    let best = progress();
    for (let failures = 1; ; failures++) {
      try {
        return await attempt();
      } catch (error) {
        if (progress() > best) {
          best = progress();
          failures = 1;
        }
        if (!(error instanceof NetworkError) || failures >= attempts) throw error;
        const pauseMs = Math.max(firstPauseMs * 2 ** (failures - 1), error.retryAfterMs);
        await sleep(Math.min(pauseMs, longestPauseMs), undefined, { signal: this.signal });
      }
    }
  }

  close(): Promise<void> {
    return this.#dispatcher.destroy();
  }
}
