// PPO with scores of your own. Run it after `npm run setup`: node examples/ppo-loop.js [MODEL] [STEPS]
import { loadPolicy } from "cohort-rl";

const [model = "openai-community/gpt2", steps = "10"] = process.argv.slice(2);
const prompts = ["The sea", "My garden", "Last winter", "A good friend"];
const scoreOf = (text) => text.split("e").length - 1; // one point for each letter e

const policy = await loadPolicy(model, { ppo: { miniBatchSize: 16, ppoEpochs: 2, initKlCoef: 0.05 } });
try {
  for (let step = 1; step <= Number(steps); step++) {
    const groups = await policy.sample(prompts, { n: 8, maxTokens: 8, seed: step });
    const rows = groups.flatMap((samples, index) =>
      samples.map(({ text, tokens }) => ({ prompt: prompts[index], tokens, score: scoreOf(text) })),
    );
    const metrics = await policy.ppoStep(rows, { learningRate: 2e-5 });
    console.log(
      `step ${step}: mean score ${metrics["ppo/mean_scores"].toFixed(2)}, KL ${metrics["objective/kl"].toFixed(2)}`,
    );
  }
} finally {
  await policy.close();
}
