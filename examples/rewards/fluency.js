// A reward that needs a model: how likely a frozen one finds the completion, as a mean log-prob.
// The token ids are the policy's, so the two must have the same tokenizer.
export const model = "HuggingFaceTB/SmolLM2-135M-Instruct";

export default async function ({ prompt, completionIds }, frozen) {
  const [logprobs] = await frozen.logprobs([{ prompt, tokens: completionIds }]);
  return logprobs.reduce((total, logprob) => total + logprob, 0) / logprobs.length;
}
