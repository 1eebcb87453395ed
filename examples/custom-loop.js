// A GRPO loop of your own. Run it after `npm run setup`: node examples/custom-loop.js [MODEL] [STEPS]
import { loadPolicy } from "cohort-rl";

const [model = "HuggingFaceTB/SmolLM2-135M-Instruct", steps = "10"] = process.argv.slice(2);
const prompts = ["The sea", "My garden", "Last winter", "A good friend"];
const reward = (text) => text.split("e").length - 1; // one point for each letter e

const policy = await loadPolicy(model);
try {
  for (let step = 1; step <= Number(steps); step++) {
    const groups = await policy.sample(prompts, { n: 8, maxTokens: 12, seed: step });
    const rows = groups.flatMap((samples, index) => {
      const mean = samples.reduce((total, { text }) => total + reward(text), 0) / samples.length;
      return samples.map(({ text, tokens }) => ({ prompt: prompts[index], tokens, advantage: reward(text) - mean }));
    });
    await policy.forwardBackward(rows);
    await policy.step({ learningRate: 2e-5 });
    const total = groups.flat().reduce((sum, { text }) => sum + reward(text), 0);
    console.log(`step ${step}: mean reward ${(total / rows.length).toFixed(2)}`);
  }
} finally {
  await policy.close();
}
