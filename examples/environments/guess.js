// A guessing game: the model finds a row's secret number with a tool that says "higher" or "lower".
const TRIES = 5;

export const tools = [
  {
    name: "guess",
    description: "Guess the number.",
    parameters: { type: "object", properties: { number: { type: "integer" } }, required: ["number"] },
  },
];

export function start({ row }) {
  return {
    observation: `Find my number, from 1 to ${row.most}. You have ${TRIES} guesses.`,
    state: { triesLeft: TRIES },
  };
}

export function step({ state, calls: [call], isCut, row }) {
  // A turn that ran out of tokens ends the episode, so it must cost more than any number of wasted tries.
  if (isCut) return { reward: -1 };
  const triesLeft = state.triesLeft - 1;
  const goOn = (observation, reward) => ({ observation, reward, state: { triesLeft }, done: triesLeft === 0 });
  const number = call?.arguments.number;
  if (call?.name !== "guess" || !Number.isInteger(number)) return goOn("Call guess with a whole number.", -0.1);
  if (number === Number(row.secret)) return { reward: 1, done: true, metrics: { found: 1 } };
  return goOn(number < row.secret ? "higher" : "lower", 0);
}
