// A policy inside a service.
import fc from "fast-check";
import { expect, it, vi } from "vitest";
import { CohortError, loadPolicy } from "../../lib/index.js";
import { TokenStream } from "../../lib/policy/inference.js";
import { asRepeated } from "../support/device.js";
import { fixture } from "../support/models.js";

const load = (options = {}) => loadPolicy(fixture("models/qwen2"), { dtype: "float32", threads: 1, ...options });
const rowsOf = (count) =>
  Array.from({ length: count }, (_, row) => ({
    prompt: `${row}`,
    tokens: Array(60).fill(row % 90),
    advantage: 1,
    score: row % 3,
  }));

it("streams each row's tokens before the call ends, and they add up to its text", async () => {
  await using policy = await load();
  const [heard, options] = [[], { n: 3, maxTokens: 30, seed: 4 }];
  const groups = await policy.sample(["a", "b"], { ...options, onToken: (token) => heard.push(token) });
  expect(groups).toEqual(await policy.sample(["a", "b"], options));
  for (const [place, samples] of groups.entries()) {
    for (const [member, { tokens, text }] of samples.entries()) {
      const own = heard.filter(({ prompt, sample }) => prompt === place && sample === member);
      expect([own.map(({ token }) => token), own.map((piece) => piece.text).join("")]).toEqual([tokens, text]);
    }
  }
});

it("ends a call whose listener throws or aborts at its first token, and no other", async () => {
  await using policy = await load();
  const endless = { n: 100_000, temperature: 0.1 };
  const stop = new AbortController();
  const throwing = vi.fn(() => expect.fail("mine"));
  const outcomes = await Promise.allSettled([
    policy.sample(["a"], { ...endless, onToken: throwing }),
    policy.sample(["a"], { ...endless, onToken: () => stop.abort("enough"), signal: stop.signal }),
    policy.sample(["b"], { maxTokens: 3 }),
  ]);
  expect(outcomes).toMatchObject([{ reason: { message: "mine" } }, { reason: "enough" }, { status: "fulfilled" }]);
  expect(throwing).toHaveBeenCalledTimes(1);
});

it("holds back part of a character, whatever the bytes and however tokens cut them", async () => {
  const pieces = fc.array(
    fc.oneof(
      fc.uint8Array({ maxLength: 2 }),
      fc.constantFrom(...Buffer.from("é日😀")).map((byte) => [byte]),
    ),
    { minLength: 1 },
  );
  const whole = fc
    .string({ unit: "grapheme", minLength: 1 })
    .map((text) => [...Buffer.from(text)].map((byte) => [byte]));
  const property = fc.asyncProperty(fc.oneof(pieces, whole), async (bytes) => {
    const decode = async (ids) => Buffer.from(ids.flatMap((id) => [...bytes[id]])).toString();
    const told = [];
    const stream = new TokenStream({ decode }, (_, text) => told.push(text));
    for (const id of bytes.keys()) stream.add(id, id === bytes.length - 1);
    await stream.delivered;
    expect(told.join("")).toBe(await decode([...bytes.keys()]));
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
});

it("decodes calls that overlap in one batch", async () => {
  await using policy = await load();
  const order = [];
  const ask = (name) => policy.sample(["a"], { maxTokens: 400, temperature: 0, onToken: () => order.push(name) });
  await Promise.all([ask("first"), ask("second")]);
  expect(order.indexOf("second")).toBeLessThan(order.lastIndexOf("first"));
});

it.for(["forwardBackward", "logprobs", "ppoStep"])(
  "serves a sample between the passes of %s, and changes neither",
  async (method) => {
    const options = { maxTokensPerPass: 64, ppo: { ppoEpochs: 1, miniBatchSize: 400 } };
    const [rows, order] = [rowsOf(400), []];
    await using quiet = await load(options);
    await using busy = await load(options);
    const ask = (policy) => policy.sample(["a"], { maxTokens: 3, seed: 1 });
    const expected = [await ask(quiet), await quiet[method](rows), await quiet.step({ learningRate: 0 })];

    const work = busy[method](rows).finally(() => order.push("work"));
    // By the end of this one, the work has reached the engine.
    while (order.length < 3) await ask(busy).then((answer) => order.push(answer));
    expect([order[2], await work, await busy.step({ learningRate: 0 })]).toEqual(asRepeated(expected));
    expect(order.indexOf("work")).toBe(3);
  },
);

it("answers any argument with a result or a coded error, and stays as it was", async () => {
  await using policy = await load({ ppo: {} });
  const check = () => policy.sample(["a"], { maxTokens: 4, seed: 1 });
  const before = await check();
  const odd = fc.oneof(
    fc.constantFrom(0, -1, 1e-300, 1e300, 2 ** 31, 2 ** 53, Number.NaN, "", "\ud800", "\0"),
    fc.integer({ min: -2, max: 110 }),
    fc.anything({ maxDepth: 1, withTypedArray: true, withBigInt: true }),
  );
  const orOdd = (sound) => fc.oneof({ weight: 4, arbitrary: sound }, { weight: 1, arbitrary: odd });
  const prompt = orOdd(
    fc.oneof(fc.string(), fc.array(fc.record({ role: orOdd(fc.constant("user")), content: odd }), { maxLength: 2 })),
  );
  const list = (item) => orOdd(fc.array(item, { maxLength: 3 }));
  const number = orOdd(fc.nat(106));
  const rows = list(
    fc.record(
      { prompt, tokens: list(number), advantage: number, score: number, oldLogprobs: list(number) },
      { requiredKeys: ["prompt", "tokens", "advantage", "score"] },
    ),
  );
  const some = (...names) => fc.dictionary(fc.constantFrom(...names), odd, { maxKeys: 2 });
  const calls = fc.oneof(
    fc.tuple(
      fc.constant("sample"),
      list(prompt),
      some("temperature", "topK", "topP", "minP", "repetitionPenalty", "stopStrings", "seed", "onToken", "signal").map(
        (options) => ({ ...options, maxTokens: 3 }),
      ),
    ),
    fc.tuple(fc.constant("sample"), fc.constant(["a"]), some("n", "maxTokens")),
    fc.tuple(fc.constantFrom("logprobs", "forwardBackward"), rows, some("temperature")),
    fc.tuple(fc.constant("ppoStep"), rows, fc.constant({ learningRate: 0 })),
    fc.tuple(
      fc.constant("step"),
      some("beta1", "maxGradNorm", "weightDecay").map((options) => ({ ...options, learningRate: 0 })),
    ),
  );
  const property = fc.asyncProperty(calls, async ([method, ...given]) => {
    const error = await policy[method](...given).then(
      () => undefined,
      (thrown) => thrown,
    );
    if (error)
      expect([error instanceof CohortError, error.code], error.stack).toEqual([true, expect.stringMatching(/^BAD_/)]);
  });
  await fc.assert(property, { seed: 3, numRuns: 1500 });
  expect(await check()).toEqual(before);
});

it("refuses every call after close, also those that were waiting", async () => {
  const policy = await load({ ppo: {} });
  const calls = () =>
    [
      policy.sample(["a"]),
      policy.logprobs(rowsOf(1)),
      policy.forwardBackward(rowsOf(1)),
      policy.step({ learningRate: 1 }),
      policy.ppoStep(rowsOf(1)),
    ].map((call) => call.catch(({ code }) => code));
  const waiting = calls();
  await policy.close();
  expect(await Promise.all([...waiting, ...calls()])).toEqual(Array(10).fill("CLOSED"));
});

it("ends a call whose listener rejects, even at the last token", async () => {
  await using policy = await load();
  const onToken = async () => expect.fail("mine");
  for (const maxTokens of [1, 20]) await expect(policy.sample(["a"], { maxTokens, onToken })).rejects.toThrow("mine");
});

it("hears an abort while a call waits behind a step, or for its listener", async () => {
  await using policy = await load();
  const [long, waiting, stuck] = [new AbortController(), new AbortController(), new AbortController()];
  const first = policy.sample(["a"], { n: 100_000, temperature: 0.1, signal: long.signal });
  const stepped = vi.fn();
  const step = policy.step({ learningRate: 0 }).then(stepped);
  const second = policy.sample(["b"], { signal: waiting.signal });
  waiting.abort("gone");
  await expect(second).rejects.toBe("gone");
  expect(stepped).not.toHaveBeenCalled();
  long.abort();
  await Promise.allSettled([first, step]);
  const onToken = () => new Promise(() => stuck.abort("stuck"));
  await expect(policy.sample(["a"], { maxTokens: 1, onToken, signal: stuck.signal })).rejects.toBe("stuck");
});

it("gives a masked token no loss and no gradient", async () => {
  await using policy = await load();
  const row = { prompt: "a", advantage: 2 };
  const resultOf = async (rows) => [
    (await policy.forwardBackward(rows)).loss,
    (await policy.step({ learningRate: 0 })).gradNorm,
  ];
  const near = (values) => values.map((value) => expect.closeTo(value, 4));
  const oldLogprobs = [-4, -5, -6, -7];
  const masked = { ...row, tokens: [5, 6, 7, 8], oldLogprobs };
  expect(
    await resultOf([
      { ...masked, mask: [1, 1, 0, 0] },
      { ...masked, mask: [0, 0, 0, 0] },
    ]),
  ).toEqual(near(await resultOf([{ ...row, tokens: [5, 6], oldLogprobs: [-4, -5] }])));
  // The ids 65 and 66 are "b" and "c".
  expect(await resultOf([{ ...masked, tokens: [65, 66, 7, 8], mask: [0, 0, 1, 1] }])).toEqual(
    near(await resultOf([{ ...row, prompt: "abc", tokens: [7, 8], oldLogprobs: [-6, -7] }])),
  );
});

it("refuses a row's misspelt key in every call, and takes a whole sample", async () => {
  await using policy = await load({ ppo: {} });
  const [[sample]] = await policy.sample(["a"], { maxTokens: 3 });
  const row = { ...sample, prompt: "a" };
  await expect(policy.forwardBackward([{ ...row, advantage: 1, oldLogProbs: [] }])).rejects.toThrow(/oldLogProbs/);
  await expect(policy.forwardBackward([{ ...row, advantage: 1, mask: [] }])).rejects.toThrow(/mask needs one entry/);
  await expect(policy.ppoStep([{ ...row, score: 1, masks: [] }])).rejects.toThrow(/masks/);
  await expect(policy.logprobs([{ ...row, tool: [] }])).rejects.toThrow(/tool/);
  await expect(policy.forwardBackward([{ ...row, reward: 1, advantage: 1 }])).resolves.toBeDefined();
});
