// `cohort serve`
import { badOption } from "../common/errors.js";
import { Resources } from "../common/resources.js";
import { option } from "../config/option.js";
import { count, integer, nonEmptyText, nullable, positive } from "../config/value-types.js";
import { STOP_SIGNALS } from "../distributed/outcome.js";
import { isLoopback, openEndpoint } from "../serve/endpoint.js";
import { ItemStore } from "../serve/response-items.js";
import type { CommandDefinition } from "../trainer/recipe-types.js";
import { openFromFlags, servedFlags } from "./served-flags.js";

const KEY_VARIABLE = "COHORT_API_KEY";

const serverFlags = {
  host: option(
    nonEmptyText,
    "127.0.0.1",
    `The address to listen on; 127.0.0.1 unless set. Beyond loopback it needs an API key.`,
  ),
  port: option(integer({ min: 0, max: 65535 }), 8000, "The port; 8000 unless set. 0 takes a free one."),
  api_key: option(
    nullable(nonEmptyText),
    null,
    `The key that clients must send. ${KEY_VARIABLE} keeps it out of the process list.`,
  ),
  served_model_name: option(
    nullable(nonEmptyText),
    null,
    "The model's name in requests. Unset, it is what --model says.",
  ),
  max_requests: option(
    count,
    1024,
    "Most requests at once, waiting ones included; 1024 unless set. More get status 429.",
  ),
  max_request_size: option(positive, 16, "MiB that a request's body may have; 16 unless set."),
};

export const serve: CommandDefinition<typeof serverFlags> = {
  summary: "Serve a model or adapter through OpenAI's Chat Completions and Responses APIs.",
  options: { ...servedFlags, ...serverFlags },
  required: ["model"],
  async run(flags, context) {
    const { host, port } = flags;
    const apiKey = flags.api_key ?? (process.env[KEY_VARIABLE] || undefined);
    if (apiKey === undefined && !isLoopback(host))
      throw badOption(`--host ${host} is open to other machines, so it needs a key. Set ${KEY_VARIABLE} or --api-key.`);
    await using resources = new Resources();
    const { answer } = await openFromFlags(flags, resources, context);
    const model = flags.served_model_name ?? String(Reflect.get(flags, "model"));
    const served = { model, apiKey, answer, items: new ItemStore() };
    const limits = { maxRequests: flags.max_requests, maxRequestBytes: Math.ceil(flags.max_request_size * 2 ** 20) };
    const { origin } = resources.hold(
      await openEndpoint({ host, port, prefix: "", servedAt: () => served, ...limits }),
    );
    const stopped = new Promise((resolve) => {
      for (const name of STOP_SIGNALS) process.once(name, resolve);
    });
    context.print(`serving ${model} at ${origin}/v1`);
    await stopped;
  },
};
