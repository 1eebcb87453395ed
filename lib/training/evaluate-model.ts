// The eval command: one evaluation of a model, with no training.
import { join } from "node:path";
import { OutputFolder } from "../checkpoint/output-folder.js";
import { type RunConfig, runConfigJson } from "../config/index.js";
import { CohortError } from "../shared/errors.js";
import { jsonText, writeSynced } from "../shared/files.js";
import { evaluate } from "./evaluation.js";
import type { RunHooks } from "./events.js";
import { openInputs, planFor, Resources, summarize, teamFor } from "./inputs.js";
import { withProfile } from "./profiler.js";
import { TeamModel } from "./team-model.js";

export async function evaluateModel(config: RunConfig, hooks: RunHooks): Promise<void> {
  const { emit } = hooks;
  const team = teamFor(config, false, hooks);
  const output = new OutputFolder(config.output_dir);
  await team.fromLeader(() => output.check(false, "Choose another folder"));
  await using resources = new Resources();
  const inputs = await openInputs(config, false, team, resources, hooks);
  const { scorer, data } = inputs;
  const plan = planFor(config, inputs, false);

  emit({ type: "activity", activity: "loading the model" });
  const { engine } = resources.hold(await TeamModel.open(config, inputs, plan, false));
  await engine.read("weights", inputs.model.regions);
  await team.fromLeader(() => output.begin(0, runConfigJson(config)));
  emit({ type: "start", summary: summarize(config, inputs, engine.kernels, plan) });

  const context = { config, engine, scorer, team };
  const metrics = await withProfile(context, emit, (profiled) =>
    evaluate(context, data.prompts, 0, output.log("completions"), profiled.emit),
  );
  const sizes = { rows: data.prompts.length, num_generations: config.num_generations_eval };
  await team.fromLeader(() =>
    writeSynced(
      join(output.path, "evaluation.json"),
      jsonText({ format_version: 1, model: config.model, ...sizes, ...metrics }),
    ),
  );
  emit({ type: "saved", what: "evaluation", folder: output.path });
  const broken = scorer.names.find(
    (name) => metrics[`rewards/${name}/failures`] === sizes.rows * sizes.num_generations,
  );
  if (broken) throw new CohortError("RUN_FAILED", `Every call of reward ${broken} failed.`);
}
