// Writes demonstrations, tasks and held-out tasks for agent.js: node examples/shop/make-rows.js FOLDER
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { asSchema } from "ai";
import { toolsFor } from "./agent.js";

const ITEMS = "lamp chair kettle pillow ladder bucket mirror candle hammer basket spoon towel".split(" ");
const HELD_OUT_ITEMS = "helmet pencil jacket rope plate clock shovel blanket".split(" ");
const COUNTS = "two three four five six seven eight nine ten eleven twelve".split(" ");
const QUESTIONS = [
  (count, item) => `What do ${count} ${item}s cost?`,
  (count, item) => `I need ${count} ${item}s. How much is that?`,
  (count, item, other) => `No ${other}s today, just ${count} ${item}s. What do I owe?`,
  (count, item, other) => `Price ${count} ${item}s for me. I have a ${other} already.`,
];

let seed = 1;
function below(limit) {
  seed = (seed * 48271) % 2147483647;
  return seed % limit;
}

function task(items) {
  const left = [...items];
  const [item, other] = [0, 1].map(() => left.splice(below(left.length), 1)[0]);
  const [count, price] = [2 + below(COUNTS.length), 13 + below(980)];
  const question = QUESTIONS[below(QUESTIONS.length)](COUNTS[count - 2], item, other);
  return { question, prices: { [item]: price, [other]: price + 1 + below(50) }, item, count, answer: count * price };
}

function demonstration({ question, prices, item, count, answer }) {
  const call = (name, input) => ({ role: "assistant", tool_calls: [{ function: { name, arguments: input } }] });
  const tools = Object.entries(toolsFor(prices)).map(([name, { description, inputSchema }]) => ({
    type: "function",
    function: { name, description, parameters: asSchema(inputSchema).jsonSchema },
  }));
  const messages = [
    { role: "user", content: question },
    call("price", { item }),
    { role: "tool", content: String(prices[item]) },
    call("multiply", { a: prices[item], b: count }),
    { role: "tool", content: String(answer) },
    { role: "assistant", content: `That is ${answer}.` },
  ];
  return { tools, messages };
}

const [folder = "."] = process.argv.slice(2);
mkdirSync(folder, { recursive: true });
for (const [name, length, rowOf] of [
  ["demonstrations", 48, () => demonstration(task(ITEMS))],
  ["tasks", 400, () => task(ITEMS)],
  ["held-out", 200, () => task(HELD_OUT_ITEMS)],
]) {
  writeFileSync(join(folder, `${name}.jsonl`), Array.from({ length }, () => `${JSON.stringify(rowOf())}\n`).join(""));
}
