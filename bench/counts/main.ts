// `npm run bench:counts`: counts the work that is waste on any GPU, on the simulator, and fails past a limit.
import { CohortError } from "../../lib/common/errors.js";
import { requireSimulator } from "../dry-runs/run.js";
import { flagParser, runBenchmark, writeResult } from "../shared/command.js";
import { formatTable } from "../shared/table.js";
import { countLaunches } from "./launches.js";
import { countTraffic } from "./traffic.js";

const atMost = (name: string, count: number, limit: number) => ({
  name,
  count,
  limit: `at most ${limit}`,
  holds: count <= limit,
});

await runBenchmark(async (args, scratch) => {
  const { json } = flagParser(
    args,
    "npm run bench:counts -- [flags]\n\nCounts launches and bytes, on gpusim.",
  ).parseSync();
  requireSimulator();
  const full = await countLaunches(scratch, 256);
  const lora = await countLaunches(scratch, 8, { lora_r: 16, lora_target_modules: "all-linear" });
  const { drawBytes, drawBytesWithTopP, narrowestLoad, sectorsOverBytes, localBytes } = await countTraffic(scratch);
  const counts = [
    atMost("Kernels for each layer of a decode step", full.perLayer, 13),
    atMost("The same with all-linear LoRA", lora.perLayer, 21),
    atMost("Other kernels in a decode step", full.besideLayers, 20),
    atMost("Stream waits for each token", full.waitsPerToken, 0),
    atMost("Launches in an update of 74,000 tokens", full.update, 10_000),
    atMost("Graphs captured after the first step", full.laterGraphs + lora.laterGraphs, 0),
    atMost("Bytes that the draw moves for each logit", drawBytes, 8),
    atMost("The same with top-p", drawBytesWithTopP, 12),
    { name: "Row kernels: bytes in an access", count: narrowestLoad, limit: "16", holds: narrowestLoad === 16 },
    atMost("Row kernels: sectors moved over bytes used", sectorsOverBytes, 1.1),
    atMost("Row kernels: bytes of local memory", localBytes, 0),
  ];
  const rows = counts.map(({ name, count, limit }) => [
    name,
    count.toLocaleString("en", { maximumFractionDigits: 2 }),
    limit,
  ]);
  console.log(formatTable(["What", "Count", "Limit"], rows));
  if (json) writeResult({ counts }, json);
  const missed = counts.filter(({ holds }) => !holds).map(({ name }) => name);
  if (missed.length > 0) throw new CohortError("RUN_FAILED", `Past its limit: ${missed.join("; ")}.`);
});
