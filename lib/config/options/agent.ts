import { z } from "zod";
import type { Agent } from "../../common/agent-types.js";
import { option } from "../option.js";
import { count, nullable, path, positive, type ValueType } from "../value-types.js";

const file = path("a file");
const source: ValueType<string | Agent> = {
  ...file,
  schema: z.union([file.schema, z.custom<Agent>((value) => typeof value === "function")]),
  fileSchema: file.schema,
};

export const agentOptions = {
  agent: option(nullable(source), null, "A file that runs your agent, which calls the model through an OpenAI client."),
  agent_timeout: option(
    positive,
    600,
    "Seconds that one rollout of the agent may take, its waits for the model included.",
  ),
  agent_concurrency: option(count, 256, "Most rollouts of the agent at once, in each process that samples."),
  agent_workers: option(nullable(count), null, "Most processes for the agent's file. Unset, it suits the machine."),
};
