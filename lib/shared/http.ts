// The two parts of undici that Cohort needs. Its entry module would also install a global dispatcher, and so take
// over the `fetch` of a program that embeds us.
import { createRequire } from "node:module";
import type { Dispatcher, EnvHttpProxyAgent } from "undici";

const require = createRequire(import.meta.url);

export function proxyAwareAgent(options: EnvHttpProxyAgent.Options): Dispatcher {
  const Agent: typeof EnvHttpProxyAgent = require("undici/lib/dispatcher/env-http-proxy-agent.js");
  // As the entry module does. A proxy's tunnel needs `connect`.
  Object.assign(require("undici/lib/dispatcher/dispatcher.js").prototype, require("undici/lib/api/index.js"));
  return new Agent(options);
}
