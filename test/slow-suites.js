// The test files that `npm test` leaves to `npm run test:all`. They start many processes, or wait on servers and timeouts.
export const SLOW_SUITES = [
  "cli/{command,demo,examples,tutorial}",
  "distributed/{launcher,outside,ranks}",
  "faults/{checkpoints,disk,download,kill,limits,passes,secrets,workers}",
  "library/host",
  "models/saved",
  "recipes/{ocr,self-play,sql,symbolic}-command",
  "recipes/{as-functions,own-recipe,reporting,sql-guard,sql-spider,video-qa}",
  "rollout/agents/{failures,sdks}",
  "rollout/environments/episodes",
  "runs/{formats,s3/uploads,trackers-faults,trackers-real}",
  "serve/command",
  "trainer/{lora,ranks}",
  "vision/{training,transformers}",
].map((name) => `test/${name}.test.ts`);
