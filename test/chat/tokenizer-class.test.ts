import { expect, it } from "vitest";
import { loadTokenizer } from "../../lib/chat/tokenizer.js";
import { askOracle } from "../support/oracle.js";
import { scratchFolder } from "../support/scratch.js";

const TEXTS = ["नमस्ते दुनिया", "ที่นี่", "مَرْحَبًا", "cafe\u0301 q\u0307!\u0301 ❤️", "WE'LL  pay 12.50\r\n\n  <|endoftext|> "];

it("splits at combining marks, or not, as transformers does for each model type and tokenizer class", async () => {
  const cases = JSON.parse(await askOracle("split_text.py", await scratchFolder(), JSON.stringify(TEXTS)));
  expect(new Set(cases.map(({ ids }) => String(ids))).size).toBe(2);
  for (const { folder, eosTokenId, ids } of cases) {
    const tokenizer = await loadTokenizer(folder);
    const encoded = await Promise.all(TEXTS.map(async (text) => [...(await tokenizer.encodePrompt(text))]));
    expect([encoded, tokenizer.eosTokenId ?? null], folder).toEqual([ids, eosTokenId]);
    expect(await tokenizer.decode(ids[0])).toBe(TEXTS[0]);
  }
});
