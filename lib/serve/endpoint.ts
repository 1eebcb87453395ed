// The HTTP server: its routes, keys, limits and streams.
import { createHash, timingSafeEqual } from "node:crypto";
import type { AddressInfo } from "node:net";
import type { FastifyReply, FastifyRequest } from "fastify";
import { badOption, messageOf } from "../common/errors.js";
import { formatBytes } from "../common/format.js";
import { chatCompletion } from "./chat-completions.js";
import { ApiError, apiErrorOf } from "./errors.js";
import { secondsNow } from "./fields.js";
import type { ItemStore } from "./response-items.js";
import { response } from "./responses.js";
import type { Answerer, Exchange, StreamEvent } from "./types.js";

/** What one base URL gives access to. */
export interface Served {
  model: string;
  /** Otherwise a request for another model is refused. */
  takesAnyName?: boolean;
  /** Without one, only requests that are addressed to this machine by a loopback name are taken. */
  apiKey: string | undefined;
  items: ItemStore;
  answer: Answerer;
}

export interface EndpointOptions {
  host: string;
  /** 0 takes any free one. */
  port: number;
  /** What comes before `/v1`. It may hold the parameter `:scope`. */
  prefix: string;
  servedAt(scope: string | undefined): Served | undefined;
  maxRequestBytes: number;
  /** Those that are being read, are waiting or are being answered. */
  maxRequests: number;
}

export interface Endpoint {
  /** Such as http://127.0.0.1:8000. */
  origin: string;
  close(): Promise<void>;
}

const RECEIVE_MS = 60_000;
/** Hundreds of clients connect at the same moment when a step begins. */
const BACKLOG = 4096;

export const isLoopback = (host: string) => /^(localhost|127(\.\d{1,3}){3}|\[::1\]|::1)$/i.test(host);
const digestOf = (text: string) => createHash("sha256").update(text).digest();

function checkAccess(served: Served | undefined, { headers, hostname }: FastifyRequest): Served {
  if (served && served.apiKey === undefined) {
    // A web page could otherwise reach the server by pointing its own domain at 127.0.0.1.
    if (isLoopback(hostname)) return served;
    throw new ApiError(403, "A server without an API key answers only at localhost or a loopback address.");
  }
  const given = /^Bearer (.*)$/i.exec(headers.authorization ?? "")?.[1] ?? "";
  if (served?.apiKey && timingSafeEqual(digestOf(given), digestOf(served.apiKey))) return served;
  throw new ApiError(401, "The API key is missing, wrong or no longer valid.", "invalid_api_key");
}

function writeEvent(reply: FastifyReply, { event, data }: StreamEvent): void {
  const { raw } = reply;
  if (!raw.headersSent) {
    void reply.hijack();
    raw.writeHead(200, { "content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache" });
  }
  if (raw.writableEnded) return;
  raw.write(`${event ? `event: ${event}\n` : ""}data: ${typeof data === "string" ? data : JSON.stringify(data)}\n\n`);
}

type Api = (body: unknown, send: (event: StreamEvent) => void, items: ItemStore) => Exchange;

async function respond(api: Api, served: Served, body: unknown, reply: FastifyReply): Promise<object | undefined> {
  const exchange: Exchange = api(body, (event) => exchange.streams && writeEvent(reply, event), served.items);
  const { model, request, streams } = exchange;
  if (model !== served.model && !served.takesAnyName) {
    const message = `The model ${JSON.stringify(model)} is not served here; ${JSON.stringify(served.model)} is.`;
    throw new ApiError(404, message, "model_not_found", "model");
  }
  const stop = new AbortController();
  const abandon = () => stop.abort(new ApiError(499, "The client has gone."));
  if (reply.raw.destroyed) abandon();
  reply.raw.on("close", abandon);
  try {
    const answers = Array.from({ length: exchange.choices }, (_, choice) =>
      served.answer(request, { signal: stop.signal, choice, streams, onDelta: (delta) => exchange.add(choice, delta) }),
    );
    const whole = exchange.finish(await Promise.all(answers));
    if (!streams) return whole;
  } catch (error) {
    if (!reply.raw.headersSent) throw error;
    exchange.fail(apiErrorOf(error).body);
  }
  reply.raw.end();
  return undefined;
}

export async function openEndpoint(options: EndpointOptions): Promise<Endpoint> {
  const { host, port, prefix, maxRequestBytes, maxRequests } = options;
  // Imported here, since most commands serve nothing.
  const { fastify } = await import("fastify");
  const app = fastify({ bodyLimit: maxRequestBytes, requestTimeout: RECEIVE_MS, forceCloseConnections: true });
  const servedFor = (request: FastifyRequest) =>
    checkAccess(options.servedAt((request.params as { scope?: string }).scope), request);

  let open = 0;
  /** Runs before the body is read. */
  async function admit(request: FastifyRequest, reply: FastifyReply): Promise<void> {
    servedFor(request);
    if (open >= maxRequests) {
      void reply.header("retry-after", "1");
      throw new ApiError(429, `The server already has ${maxRequests} requests. Try again.`, "rate_limit_exceeded");
    }
    open++;
    reply.raw.on("close", () => open--);
  }

  app.removeContentTypeParser("text/plain");
  app.setErrorHandler((thrown, _, reply) => {
    const error = apiErrorOf(thrown);
    const size = error.status === 413 && {
      message: `The request is over the limit of ${formatBytes(maxRequestBytes)}.`,
    };
    return reply.status(error.status).send({ error: { ...error.body, ...size } });
  });
  app.setNotFoundHandler(() => {
    throw new ApiError(404, "The routes are POST /v1/chat/completions, POST /v1/responses and GET /v1/models.");
  });
  for (const [path, api] of Object.entries<Api>({ "chat/completions": chatCompletion, responses: response })) {
    app.post(`${prefix}/v1/${path}`, { onRequest: admit }, (request, reply) =>
      respond(api, servedFor(request), request.body, reply),
    );
  }
  const created = secondsNow();
  app.get(`${prefix}/v1/models`, async (request) => ({
    object: "list",
    data: [{ id: servedFor(request).model, object: "model", created, owned_by: "cohort" }],
  }));

  await app.listen({ host, port, backlog: BACKLOG }).catch((cause) => {
    throw badOption(`Cannot listen on ${host}, port ${port}: ${messageOf(cause)}.`, { cause });
  });
  const address = app.server.address() as AddressInfo;
  return { origin: `http://${host.includes(":") ? `[${host}]` : host}:${address.port}`, close: () => app.close() };
}
