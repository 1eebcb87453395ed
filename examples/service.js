// A service that answers, takes feedback on its answers as rewards, and keeps training.
//   node examples/service.js [MODEL] [PORT] [FOLDER]
//   curl -N localhost:8080/answers --json '{"prompt": "The sea"}'
//   curl localhost:8080/feedback --json '{"id": "...", "reward": 1}'
// It has no accounts, so it listens only on loopback. Ctrl-C saves the model in FOLDER.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { loadPolicy } from "cohort-rl";

const [model = "HuggingFaceTB/SmolLM2-135M-Instruct", port = "8080", folder = "runs/service"] = process.argv.slice(2);
const [BATCH, LEARNING_RATE, MOST_UNRATED, MOST_BYTES] = [16, 2e-5, 10_000, 65_536];

const policy = await loadPolicy(model, { maxTokensPerPass: 256 });
const unrated = new Map();
const rated = [];
let updates = 0;
let training = Promise.resolve();

const refusal = (status, message) => Object.assign(new Error(message), { status });

async function learnFrom(batch) {
  const mean = batch.reduce((total, { reward }) => total + reward, 0) / batch.length;
  await policy.forwardBackward(batch.map((row) => ({ ...row, advantage: row.reward - mean })));
  await policy.step({ learningRate: LEARNING_RATE });
  updates++;
}

/** A line of JSON for each token, and a last one with the answer's id. */
async function answer({ prompt, maxTokens = 32 }, response) {
  const gone = new AbortController();
  response.on("close", () => gone.abort());
  const onToken = ({ text }) => response.write(`${JSON.stringify({ text })}\n`);
  const [[{ text, tokens, logprobs }]] = await policy.sample([prompt], { maxTokens, onToken, signal: gone.signal });
  const id = randomUUID();
  // The weights may have moved by the time the feedback comes, and the old log-probs correct for that.
  unrated.set(id, { prompt, tokens, oldLogprobs: logprobs });
  if (unrated.size > MOST_UNRATED) unrated.delete(unrated.keys().next().value);
  return { id, answer: text };
}

function feedback({ id, reward }) {
  if (!Number.isFinite(reward)) throw refusal(400, "reward must be a number");
  if (!unrated.has(id)) throw refusal(404, "no answer with that id waits for feedback");
  rated.push({ ...unrated.get(id), reward });
  unrated.delete(id);
  if (rated.length === BATCH) {
    const batch = rated.splice(0);
    training = training.then(() => learnFrom(batch)).catch((error) => console.error(error.message));
  }
  return { updates };
}

async function route(request, response) {
  const path = `${request.method} ${request.url}`;
  if (path === "GET /status") return { updates, rated: rated.length, unrated: unrated.size };
  if (path !== "POST /answers" && path !== "POST /feedback") throw refusal(404, "no such route");
  // A web page cannot send this type to another origin unasked.
  if (!request.headers["content-type"]?.startsWith("application/json")) throw refusal(415, "send JSON");
  if (!(Number(request.headers["content-length"]) <= MOST_BYTES)) throw refusal(413, "send a length of up to 64 KiB");
  const body = (await json(request).catch(() => Promise.reject(refusal(400, "the body is not JSON")))) ?? {};
  return path === "POST /answers" ? answer(body, response) : feedback(body);
}

const server = createServer(async (request, response) => {
  response.setHeader("content-type", "application/x-ndjson");
  const reply = await route(request, response).catch((error) => {
    response.statusCode = error.status ?? (String(error.code).startsWith("BAD_") ? 400 : 500);
    return { error: error.message };
  });
  response.end(`${JSON.stringify(reply)}\n`);
});
await once(server.listen(Number(port), "127.0.0.1"), "listening");
console.log(`listening on http://127.0.0.1:${server.address().port}`);

await Promise.race([once(process, "SIGINT"), once(process, "SIGTERM")]);
server.close().closeAllConnections();
await training;
await policy.save(folder);
await policy.close();
