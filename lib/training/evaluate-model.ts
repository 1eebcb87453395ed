// The eval command: one evaluation of a model, with no training.

import { join } from "node:path";
import { OutputFolder } from "../checkpoint/output-folder.js";
import type { Team } from "../cluster/team.js";
import { type RunConfig, runConfigJson } from "../config/index.js";
import { CohortError } from "../shared/errors.js";
import { jsonText, writeSynced } from "../shared/files.js";
import { dryRun } from "./dry-run.js";
import type { RunHooks } from "./hooks.js";
import { openInputs, planFor, summarize, teamFor } from "./inputs.js";
import { evaluatorOf } from "./method.js";
import { owningFolder } from "./own-folder.js";
import { withProfile } from "./profiler.js";
import { Resources } from "./resources.js";
import { loadRewardModels } from "./reward-models.js";
import { TeamModel } from "./team-model.js";

export async function evaluateModel(config: RunConfig, hooks: RunHooks): Promise<void> {
  if (config.dry_run) return void (await dryRun(config, false, hooks));
  const team = teamFor(config, false, hooks);
  return owningFolder(config.output_dir, team, hooks, (owning) => evaluateAs(team, config, owning));
}

async function evaluateAs(team: Team, config: RunConfig, hooks: RunHooks): Promise<void> {
  const { emit } = hooks;
  const output = new OutputFolder(config.output_dir);
  await team.fromLeader(() => output.check(false, "Choose another folder"));
  await using resources = new Resources();
  const inputs = await openInputs(config, false, team, resources, hooks);
  const plan = planFor(config, inputs, false);

  emit({ type: "activity", activity: "loading the model" });
  const model = resources.hold(await TeamModel.open(config, inputs, plan, false));
  const { engine } = model;
  await engine.load();
  await loadRewardModels(config, inputs, resources);
  await team.fromLeader(() => output.begin(0, runConfigJson(config, hooks.recipe?.settings)));
  const summary = summarize(config, inputs, engine.kernels, plan);
  emit({ type: "start", summary });

  const context = { config, engine, model, team };
  const metrics = await withProfile(
    context,
    emit,
    async (profiled) =>
      (await evaluatorOf(context, inputs.task, "data")?.(0, output.log("completions"), profiled.emit)) ?? {},
  );
  const sizes = { rows: summary.data.rows, num_generations: config.num_generations_eval };
  await team.fromLeader(() =>
    writeSynced(
      join(output.path, "evaluation.json"),
      jsonText({ format_version: 1, model: config.model, ...sizes, ...metrics }),
    ),
  );
  emit({ type: "saved", what: "evaluation", folder: output.path });
  const broken = summary.rewards.find(
    (name) => metrics[`rewards/${name}/failures`] === sizes.rows * sizes.num_generations,
  );
  if (broken) throw new CohortError("RUN_FAILED", `Every call of reward ${broken} failed.`);
}
