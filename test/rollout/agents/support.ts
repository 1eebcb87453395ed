import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { fixture } from "../../support/models.js";
import { scratchFolder } from "../../support/scratch.js";

export const AGENT_RUN = { model: fixture("sft/model"), reward: [], max_completion_length: 6, max_prompt_length: 400 };

export async function ask({ baseURL, apiKey, model, signal }, messages, more = {}) {
  const headers = { authorization: `Bearer ${apiKey}`, "content-type": "application/json" };
  const body = JSON.stringify({ model, messages, ...more });
  const response = await fetch(`${baseURL}/chat/completions`, { method: "POST", headers, body, signal });
  const { choices, error } = await response.json();
  if (error) throw new Error(`${response.status} ${error.message}`);
  return choices[0].message;
}

/** Two turns of one chat, and a sub-agent that forks beside the second. */
export async function forking(input) {
  const chat = [{ role: "user", content: input.row.prompt }];
  chat.push(await ask(input, chat), { role: "user", content: "More" });
  const said = [await ask(input, chat), await ask(input, [{ role: "user", content: `Sum up: ${chat[1].content}` }])];
  return (
    [...said.map(({ content }) => content).join("")].reduce((total, letter) => total + letter.codePointAt(0), 0) % 5
  );
}

/** `source` can use `ask`. */
export async function agentFile(source) {
  const file = join(await scratchFolder(), "helper.js");
  await writeFile(file, `${ask}\n${source}`);
  return file;
}

export async function misbehaving(input) {
  const { kind } = input.row;
  if (kind === "idle") return 1;
  await ask(input, [{ role: "user", content: kind }]);
  if (kind === "throw") throw new Error(`bad ${input.apiKey}`);
  if (kind === "hang") await new Promise(() => {});
  if (kind === "exit") process.exit(3);
  while (kind === "spin") Math.random();
  return kind === "silent" ? undefined : 1;
}
