// A user's program. .ci/package-check compiles and runs it against the installed package.
import { equal, ok } from "node:assert/strict";
import { loadPolicy, type TrainOptions, train } from "cohort-rl";
import reward from "./reward.js";

const [model = "", data = ""] = process.argv.slice(2);
const options: TrainOptions = { model, data, reward, max_steps: 1, num_generations: 4, max_completion_length: 8 };
const { outputDir, step } = await train({ ...options, output_dir: "library-run" });
equal(step, 1);

await using policy = await loadPolicy(outputDir);
const [samples] = await policy.sample(["One"], { n: 2, maxTokens: 4 });
equal(samples?.length, 2);
// @ts-expect-error A sample has a type, and it has no such field.
ok(!samples?.[0]?.nonsense);
