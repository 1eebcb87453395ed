import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { cacheFolder } from "../../bench/peer/python.js";
import { loadPolicy } from "../../lib/index.js";
import { saveModel } from "../../lib/model/save.js";
import { packageRoot } from "../../lib/shared/paths.js";
import { fixture, openEngine } from "../support/models.js";
import { scratchFolder } from "../support/scratch.js";

const python = join(cacheFolder, "oracle/bin/python");

it.for(["qwen2", "qwen3", "llama", "gpt2"])(
  "transformers loads a saved %s and gives the same log-probs",
  async (name, { skip }) => {
    if (!existsSync(python)) skip("needs the Python environment that .ci/run makes");
    const folder = await scratchFolder();
    if (name === "qwen3") {
      const engine = await openEngine(fixture("models", name));
      await saveModel(engine.model, folder, "float32", (regions) => engine.write("weights", regions), 30_000);
    } else {
      await using policy = await loadPolicy(fixture("models", name));
      await policy.save(folder);
    }
    const check = [join(packageRoot, "test/oracles/check_saved.py"), folder, fixture("models", name, "expected.json")];
    await expect(promisify(execFile)(python, check)).resolves.toBeDefined();
  },
);
