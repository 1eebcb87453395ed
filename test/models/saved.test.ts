import { join } from "node:path";
import { expect, it } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { saveModel } from "../../lib/models/save.js";
import { ADAPTERS, FAMILIES, fixture, openEngine } from "../support/models.js";
import { askOracle } from "../support/oracle.js";
import { scratchFolder } from "../support/scratch.js";

/** Python is slow to start, so one call checks every source. */
async function expectSameLogprobs(sources, save) {
  const paths = [];
  for (const source of sources) {
    const folder = await scratchFolder();
    await save(source, folder);
    paths.push(folder, join(source.folder, "expected.json"));
  }
  expect((await askOracle("check_saved.py", ...paths)).match(/largest/g)).toHaveLength(sources.length);
}

it("transformers loads a saved model of each family and gives the same log-probs", () =>
  expectSameLogprobs(
    FAMILIES.map((name) => ({ name, folder: fixture("models", name) })),
    async ({ name, folder }, saved) => {
      if (name === "qwen3") {
        const engine = await openEngine(folder);
        await saveModel(engine.model, saved, "float32", (regions) => engine.write("weights", regions), 30_000);
      } else {
        await using policy = await loadPolicy(folder);
        await policy.save(saved);
      }
    },
  ));

// transformers needs bitsandbytes or a GPU to load a quantised base, so those adapters are merged.
it("PEFT loads a saved adapter of each family, or transformers the merged model, and gives the same log-probs", () =>
  expectSameLogprobs(ADAPTERS, async ({ name, folder, base }, saved) => {
    await using policy = await loadPolicy(base, { adapter: folder, dtype: "float32" });
    await policy.save(saved, { merged: !FAMILIES.includes(name), dtype: "float32" });
  }));
