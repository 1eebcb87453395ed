// The eval command: one evaluation of a model, with no training.
import { join } from "node:path";
import { OutputFolder } from "../checkpoint/output-folder.js";
import { type RunConfig, runConfigJson } from "../config/index.js";
import { Engine } from "../policy/engine.js";
import { CohortError } from "../shared/errors.js";
import { jsonText, writeSynced } from "../shared/files.js";
import { evaluate } from "./evaluation.js";
import type { RunHooks } from "./events.js";
import { openInputs, planFor, Resources, summarize } from "./inputs.js";

export async function evaluateModel(config: RunConfig, hooks: RunHooks): Promise<void> {
  const { emit, signal } = hooks;
  const output = new OutputFolder(config.output_dir);
  await output.check(false, "Choose another folder");
  await using resources = new Resources();
  const inputs = await openInputs(config, false, resources, hooks);
  const { model, tokenizer, scorer, hardware, data } = inputs;
  const plan = planFor(config, inputs, false);

  emit({ type: "activity", activity: "loading the model" });
  const engine = resources.hold(await Engine.open(model, tokenizer, plan, hardware.threads));
  await engine.read("weights", model.regions);
  await output.begin(0, runConfigJson(config));
  emit({ type: "start", summary: summarize(config, inputs, engine.kernels, plan) });

  const metrics = await evaluate({ config, engine, scorer, signal }, data.prompts, 0, output.log("completions"), emit);
  const sizes = { rows: data.prompts.length, num_generations: config.num_generations_eval };
  await writeSynced(
    join(output.path, "evaluation.json"),
    jsonText({ format_version: 1, model: config.model, ...sizes, ...metrics }),
  );
  emit({ type: "saved", what: "evaluation", folder: output.path });
  const broken = scorer.names.find(
    (name) => metrics[`rewards/${name}/failures`] === sizes.rows * sizes.num_generations,
  );
  if (broken) throw new CohortError("RUN_FAILED", `Every call of reward ${broken} failed.`);
}
