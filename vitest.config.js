import { defineConfig } from "vitest/config";

export default defineConfig({
  test: {
    include: ["test/**/*.test.ts"],
    maxWorkers: 2,
    // By default the engine's threads spin for long while they wait, and files that run side by side slow each other badly.
    env: { GOMP_SPINCOUNT: "2000" },
    testTimeout: 120_000,
    hookTimeout: 120_000,
  },
});
