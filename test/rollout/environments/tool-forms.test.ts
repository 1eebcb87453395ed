import { jsonSchema, tool, zodSchema } from "ai";
import { expect, it } from "vitest";
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { openInlineTools } from "../../../lib/rollout/environments/environment.js";

const numbers = z.object({ a: z.number().describe("first"), b: z.number().default(10) });
const oldNumbers = z3.object({ a: z3.number().describe("first"), b: z3.number().default(10) });
const execute = ({ a, b = 10 }) => a + b;

async function replyTo(environment, given) {
  const turn = { state: undefined, text: "", calls: [{ name: "add", arguments: given }], turn: 1 };
  return (await environment.step({ bonus: 5 }, turn)).messages[0].content;
}

it.for([
  ["zod in the AI SDK", { add: tool({ inputSchema: numbers, execute: ({ a, b }) => a + b }) }],
  ["zodSchema() of zod 3", { add: tool({ inputSchema: zodSchema(oldNumbers), execute }) }],
  ["jsonSchema()", { add: tool({ inputSchema: jsonSchema(z.toJSONSchema(numbers, { io: "input" })), execute }) }],
  ["zod as parameters", [{ name: "add", parameters: numbers, run: ({ a, b }) => a + b }]],
])("shows, checks and runs a tool with %s", async ([, tools]) => {
  await using environment = openInlineTools(tools, {});
  const [{ function: shown }] = environment.tools;
  expect(shown).toMatchObject({
    name: "add",
    parameters: { properties: { a: { description: "first" } }, required: ["a"] },
  });
  expect(shown.parameters).not.toHaveProperty("$schema");
  expect(await replyTo(environment, { a: 1 })).toBe("11");
  expect(await replyTo(environment, { a: "x" })).toMatch(/^Error: wrong arguments for add: a: /);
});

it("gives an AI SDK tool the row, and takes the last value that it yields", async () => {
  async function* stepwise({ a }, { experimental_context: { row } }) {
    yield "working";
    yield { sum: a + row.bonus };
  }
  await using environment = openInlineTools({ add: tool({ inputSchema: numbers, execute: stepwise }) }, {});
  expect(await replyTo(environment, { a: 1 })).toBe('{"sum":6}');
});

it.for([
  [{ inputSchema: numbers, execute, needsApproval: true }, "needsApproval in the tool add"],
  [{ inputSchema: oldNumbers, execute }, "wrap it in zodSchema()"],
  [{ inputSchema: z.object({ a: z.date() }), execute }, "schema in the tool add that cannot be used"],
  [{ inputSchema: numbers }, "no run function in the tool add"],
])("refuses bad tool %#", ([add, message]) => {
  expect(() => openInlineTools({ add }, {})).toThrow(message);
});
