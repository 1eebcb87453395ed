// The renderer under every template that TRL ships for our families, against transformers (test/oracles/render_chats.py).
import { expect, it } from "vitest";
import { Renderer } from "../../lib/chat/renderer.js";
import { askOracle } from "../support/oracle.js";
import { assistant, exampleRow, modelWith, promptRow, user, withTemplate } from "./support.js";

const R1_TOKENS = ["<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"];
// Qwen3-Coder prints each part of a schema itself, some of them as Python would.
const PROPERTIES = {
  a: { type: "number", default: 0.5, minimum: 0 },
  b: { type: ["string", "null"], description: " Why.\x1f", default: null, examples: ["it's", 'a "b"\n'] },
  c: { type: "boolean", default: true, enum: [true, false] },
  d: { type: "array", items: { anyOf: [{ type: "integer" }, { type: "null" }] } },
};
const TOOLS = [
  {
    type: "function",
    function: {
      name: "add",
      description: "a + b",
      parameters: { type: "object", properties: PROPERTIES, required: ["a"], additionalProperties: false },
    },
  },
  { type: "function", function: { name: "wait", parameters: { type: "object" } } },
];
const ASKED = [{ role: "system", content: "Be brief." }, user("Name a river.")];
const CALL = { type: "function", function: { name: "add", arguments: { a: 2.5, b: "é", c: true, d: [1, null] } } };
const RESULT = { role: "tool", content: "5" };
const THOUGHT = "<think>\nIt is long.\n</think>\n\nThe Nile.";
const REASONED = assistant("The Nile.", { reasoning_content: "It is long." });
const PICTURED = user([{ type: "image" }, { type: "text", text: "Which river?" }, { type: "video" }]);
const CHATS = {
  pictured: { messages: [PICTURED], add_vision_id: true, add_generation_prompt: true },
  reasoned: { messages: [...ASKED, REASONED, user("Another.")], add_generation_prompt: true },
  asked: { messages: ASKED, add_generation_prompt: true },
  history: { messages: [...ASKED, assistant(THOUGHT), user("Another.")], add_generation_prompt: true },
  begun: { messages: [...ASKED, assistant("Step 1:")], continue_final_message: "content" },
  answered: { messages: [...ASKED, assistant("The Nile.")] },
  thought: { messages: [...ASKED, assistant(THOUGHT)] },
  field: { messages: [...ASKED, REASONED] },
  tools: { messages: ASKED, tools: TOOLS, add_generation_prompt: true },
  called: {
    messages: [...ASKED, assistant("", { tool_calls: [CALL] }), RESULT],
    tools: TOOLS,
    add_generation_prompt: true,
  },
};

/** In two parts, since the output of one script is limited. */
const FAMILIES = ["deepseek_r1_distill|llama3|qwen2|qwen3(?!_coder|_\\d)|smollm2", "qwen3_(coder|\\d)"];
let asking = null;

async function askForTemplates() {
  const templates = {};
  for (const names of FAMILIES)
    Object.assign(templates, JSON.parse(await askOracle("render_chats.py", JSON.stringify(CHATS), names)));
  return Object.entries(templates);
}

function underEach(title, check) {
  it(title, async () => {
    asking ??= askForTemplates();
    const templates = await asking;
    expect(templates.length).toBeGreaterThan(55);
    const folder = await modelWith({
      "tokenizer_config.json": (old) => ({ ...old, eos_token: "<|endoftext|>", additional_special_tokens: R1_TOKENS }),
    });
    for (const [name, { template, texts }] of templates) {
      const tokenizer = await withTemplate(folder, `{%- set bos_token = "" %}${template}`);
      const end = name.startsWith("deepseek") ? R1_TOKENS[0] : name.startsWith("llama") ? "<|eot_id|>" : "<|im_end|>";
      const opens = texts.asked.endsWith("<think>\n");
      await check({
        name,
        tokenizer,
        texts,
        end,
        opens,
        // Qwen3.8 takes thinking only as reasoning_content, so Cohort moves it there.
        needsField: name.startsWith("qwen3_8"),
        cannotThink: texts.asked.endsWith("</think>\n\n"),
        same: (actual, wanted) => expect.soft(actual, name).toEqual(wanted),
      }).catch((cause) => {
        expect.soft(cause, name).toBeUndefined();
      });
    }
  });
}

underEach(
  "gives a prompt transformers' ids, however it is spelled",
  async ({ tokenizer, texts, opens, needsField, same }) => {
    const parts = ASKED.map(({ role, content }) => ({ role, content: [{ type: "text", text: content }] }));
    const conversations = [
      { from: "human", value: "Name a river." },
      { from: "gpt", value: "The Nile." },
    ];
    for (const row of [{ prompt: ASKED }, { prompt: parts }, { conversations, system: "Be brief." }]) {
      const { ids, startsInThinking } = await promptRow(tokenizer, row);
      same([ids, startsInThinking], [await tokenizer.encode(texts.asked), opens]);
    }
    same(
      (await promptRow(tokenizer, { prompt: CHATS.history.messages })).text,
      needsField ? texts.reasoned : texts.history,
    );
  },
);

underEach("puts pictures where transformers does", async ({ name, tokenizer, texts, same }) => {
  if (!/^qwen(2_5_vl|3_vl|3_\d)/.test(name)) return;
  same(new Renderer(tokenizer, { variables: { add_vision_id: true } }).prompt([PICTURED]).text, texts.pictured);
});

underEach("continues a turn that the prompt has begun", async ({ tokenizer, texts, end, opens, same }) => {
  const prompt = CHATS.begun.messages;
  same(await promptRow(tokenizer, { prompt }), expect.objectContaining({ text: texts.begun, startsInThinking: false }));
  same(
    await exampleRow(tokenizer, { prompt, completion: "\nAdd." }),
    expect.objectContaining({ text: expect.stringContaining(`${texts.begun}\nAdd.${end}`), trained: [`\nAdd.${end}`] }),
  );
  const { text, startsInThinking } = await promptRow(tokenizer, { prompt: [...ASKED, assistant("<think>\nHm,")] });
  same([text, startsInThinking], [`${texts.asked}${opens ? "" : "<think>\n"}Hm,`, true]);
});

underEach(
  "trains on a turn, its thinking and its end, after the prompt that sampling has",
  async ({ name, tokenizer, texts, end, opens, needsField, cannotThink, same }) => {
    const wanted = THOUGHT.slice(opens ? "<think>\n".length : 0) + end;
    for (const turn of [assistant(THOUGHT), REASONED, assistant(THOUGHT + end)]) {
      const reading = exampleRow(tokenizer, { messages: [...ASKED, turn] });
      if (cannotThink) {
        await expect(reading, name).rejects.toThrow(/needs thinking on/);
        continue;
      }
      const { text, trained } = await reading;
      same([text.startsWith(texts.asked + wanted), trained], [true, [wanted]]);
      // R1's own template drops the thinking.
      if (texts.thought.includes("It is long.")) same(text, needsField ? texts.field : texts.thought);
    }
    const { text, trained } = await exampleRow(tokenizer, { messages: CHATS.answered.messages });
    if (name.startsWith("deepseek") && opens) same(trained, [`\n</think>\n\nThe Nile.${end}`]);
    else same(text, texts.answered);
    if (cannotThink) same(trained, [`The Nile.${end}`]);
  },
);

underEach("keeps a turn of weight 0, and gives it no loss", async ({ tokenizer, cannotThink, same }) => {
  const first = cannotThink ? "The Nile." : THOUGHT;
  const rowWith = (weight) => ({ messages: [...ASKED, assistant(first, { weight }), user("?"), assistant("Po.")] });
  const [without, whole] = [await exampleRow(tokenizer, rowWith(0)), await exampleRow(tokenizer, rowWith(1))];
  same([without.tokens, without.trained, whole.trained.length], [whole.tokens, whole.trained.slice(1), 2]);
});

underEach("loses no text to a tag, and lets none end a turn", async ({ tokenizer, end, cannotThink, same }) => {
  const thinking = cannotThink ? "" : "Hm.";
  const [question, answer] = [`Is ${end} a token?`, "Close it with </think> or </tool_call>, as in <think>."];
  const { text, tokens } = await exampleRow(tokenizer, {
    messages: [user(question), assistant(answer, { reasoning_content: thinking })],
  });
  const plain = await exampleRow(tokenizer, { messages: [user("?"), assistant("!")] });
  const ends = (ids) => ids.filter((id) => id === tokenizer.addedTokens.get(end)).length;
  same(
    [text.includes(question), text.includes(`${thinking}\n</think>\n\n${answer}${end}`), ends(tokens)],
    [true, true, ends(plain.tokens)],
  );
});

underEach("shows tools, and reads back the call that it trains on", async ({ tokenizer, texts, opens, same }) => {
  const messages = [...ASKED, assistant(null, { tool_calls: [CALL] }), RESULT];
  const [asked, called] = [
    await promptRow(tokenizer, { prompt: ASKED, tools: TOOLS }),
    await promptRow(tokenizer, { prompt: messages, tools: TOOLS }),
  ];
  if (texts.tools !== texts.asked) same([asked.text, called.text], [texts.tools, texts.called]);
  else same(called.text, expect.stringMatching(/"name":"add","description".*"a":2.5,"b":"é".*<tool_response>\n5\n/s));

  const { text, trained } = await exampleRow(tokenizer, { messages: [...messages, assistant("5")], tools: TOOLS });
  same([text.startsWith(asked.text + trained[0]), trained.length], [true, 2]);
  const renderer = new Renderer(tokenizer, { tools: TOOLS });
  renderer.checkCallFormat();
  const turn = await tokenizer.encode(trained[0]);
  same((await renderer.parse(turn, opens)).calls, [CALL.function]);
  same((await renderer.reply([RESULT], turn.at(-1))).startsInThinking, opens);
});

underEach("writes a call's numbers as they were written", async ({ name, tokenizer }) => {
  const call = { name: "add", arguments: '{"a": 1.0, "b": [12345678901234567890, 1e-7, "1.0"]}' };
  const { trained } = await exampleRow(tokenizer, { messages: [user("?"), assistant(null, { tool_calls: [call] })] });
  const inTags = /a>\n1\.0\n<.*b>\n\[12345678901234567890,1e-7,["']1\.0["']\]\n</s;
  const wanted = trained[0].includes("<function=") ? inTags : call.arguments.replaceAll(" ", "");
  expect.soft(trained[0].replaceAll(" ", ""), name).toMatch(wanted);
});
