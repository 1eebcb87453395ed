// The page in a real browser, clicked through as a reader would.
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import type { Browser } from "playwright-core";
import { afterAll, beforeEach, describe, expect, it, onTestFinished } from "vitest";
import { findBrowser } from "../../../lib/recipes/ocr/math/browser.js";
import { fixture } from "../../support/models.js";
import { needTool } from "../../support/needs.js";
import { run } from "../../support/runs.js";
import { scratchFolder } from "../../support/scratch.js";
import { evaluationFolder, report, runFolder } from "./support.js";

const MARKUP = '</script><!--<script><img src="x.png" onerror="document.title=1"><b>bold</b> $& &amp;';
const { path: executablePath } = findBrowser();

describe("the page", () => {
  let browser: Browser;
  beforeEach(async () => {
    needTool(executablePath, "Chromium or Chrome");
    browser ??= await (await import("playwright-core")).chromium.launch({ executablePath });
  });
  afterAll(() => browser?.close());

  /** The test fails if the page asks for anything but itself, or has an error. */
  async function open(...folders) {
    const url = pathToFileURL((await report(...folders)).page).href;
    const page = await browser.newPage();
    const faults = [];
    page.on("pageerror", (error) => faults.push(error));
    page.on("console", (message) => faults.push(message.text()));
    page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
    onTestFinished(async () => {
      await page.close();
      expect(faults).toEqual([]);
    });
    await page.goto(url);
    return { page, texts: (selector) => page.locator(selector).allTextContents() };
  }

  it("leads with the KL to the teacher for a distillation", async () => {
    const distillation = { algorithm: "distill", teacher: fixture("models/qwen3"), reward: undefined, max_steps: 1 };
    const { texts } = await open((await run(distillation)).folder);
    expect((await texts(".chart h3"))[0]).toBe("KL to the teacher");
    expect(await texts("td")).toContainEqual(expect.stringMatching(/^teacher_kl \d/));
  });

  it("overlays runs, hides one, and shows episodes, warnings and options", async () => {
    const { page, texts } = await open(...["v4-episodes", "v4", "v4-ppo"].map((name) => fixture("formats", name)));
    expect(await texts(".chart h3")).toEqual(
      expect.arrayContaining([
        "Reward",
        "Completion length",
        "KL per token",
        "KL per completion",
        "Entropy",
        "Speed, tokens a second",
      ]),
    );
    expect((await texts(".warning"))[0]).toMatch(/^v4\. .*word-limit has been null/);
    const chart = page.locator(".chart").first();
    const drawing = () => chart.locator("canvas").evaluate((canvas) => canvas.toDataURL());
    const before = await drawing();
    expect(await chart.locator(".values span").allTextContents()).toEqual(["last", "3.38", "0.0188", "-0.974"]);
    await page.getByLabel("Show v4", { exact: true }).uncheck();
    expect(await chart.locator(".values span").allTextContents()).toEqual(["last", "3.38", "-0.974"]);
    expect(await drawing()).not.toBe(before);

    await chart.locator(".u-over").click({ position: { x: 3, y: 30 } });
    expect(await texts(".group h3")).toEqual([expect.stringContaining("Step 1, group 0")]);
    expect((await texts(".completion .turn .faint")).slice(0, 3)).toEqual(["assistant", "tool", "assistant"]);

    await page.getByText("more metrics").click();
    await page.getByRole("heading", { name: "ppo/loss/value" }).waitFor();
    await page.getByText(/^Options/).click();
    expect(await texts("tr.differs")).toContain("algorithmgrpogrpoppo");
  });

  it("shows markup as text wherever it comes from, and browses groups", async () => {
    const line = (step, group, completion, reward, advantage) => ({
      step,
      group,
      prompt: `${MARKUP} ${group}`,
      completion,
      reward,
      advantage,
    });
    const call = { type: "function", function: { name: "look", arguments: { at: "<i>" } } };
    const files = {
      "run_config.json": { algorithm: MARKUP },
      "metrics.jsonl": [
        { step: 1, reward: 0, [MARKUP]: 1 },
        { step: 2, reward: 1, eval_reward: 0.5 },
      ],
      "completions.jsonl": [
        ...[line(1, 0, "needle", 0, 0), line(1, 0, "needle", 0, 0)],
        ...[line(2, 0, "worse", 0, -0.7), line(2, 0, MARKUP, 1, 0.7), line(2, 1, "unscored", null, 0)],
      ],
      "eval_completions.jsonl": [{ ...line(2, 0, "", 1), messages: [{ role: "assistant", tool_calls: [call] }] }],
    };
    const { page, texts } = await open(await runFolder(files, join(await scratchFolder(), "<b>run")));
    await page.getByText(/^Options/).click();
    expect(await texts(".completion pre")).toEqual([MARKUP, "worse"]);
    expect(await texts(".scores b")).toEqual(["1", "+0.7", "0", "-0.7"]);
    expect([await page.locator("img, pre *").count(), await page.title()]).toEqual([0, "<b>run · Cohort"]);
    expect(await texts(".values")).toEqual(["last1eval 0.5"]);

    await page.locator(".groups button").last().click();
    expect(await texts(".completion pre")).toEqual(["unscored"]);
    await page.getByLabel("Step", { exact: true }).fill("0");
    await page.reload();
    expect(await texts(".completion")).toEqual([expect.stringMatching(/sampled 2 times.*needle/)]);
    await page.getByLabel("Filter").selectOption("With unequal rewards");
    expect(await texts(".group h3")).toEqual([expect.stringContaining("Step 2")]);
    await page.getByLabel("Search").fill("NEEDLE");
    expect(await texts(".group")).toEqual(["No group on this page matches."]);
    await page.getByLabel("Filter").selectOption("All groups");
    expect(await texts(".completion pre")).toEqual(["needle"]);
    await page.getByLabel("Search").fill("");
    await page.getByLabel("Run", { exact: true }).selectOption("<b>run: evaluation");
    expect(await texts(".completion pre")).toEqual(['→ look({"at":"<i>"})']);
  });

  it("shows users' own metrics first, intervals beside their values, and no chart twice", async () => {
    const reward = function mine({ completionIds: [first] }) {
      return { reward: first % 5, metrics: { [MARKUP]: first } };
    };
    const { page, texts } = await open((await run({ reward, test_split_size: 4 })).folder);
    expect((await texts(".chart h3")).slice(0, 2)).toEqual(["Reward", `mine: ${MARKUP}`]);
    expect((await texts(".values"))[0]).toMatch(/eval [\d.]+ \[[-\d.]+, [\d.]+\]/);
    await page.getByText("more metrics").click();
    await page.getByRole("heading", { name: "reward_std" }).waitFor();
    expect((await texts(".chart h3")).filter((title) => /^(rewards\/|Reward:)|_ci_/.test(title))).toEqual([
      "rewards/mine/failures",
    ]);
  });

  it("shows two evaluations' scores and their paired difference", async () => {
    const { texts } = await open(
      await evaluationFolder("a", [0, 0, 0, 1]),
      await evaluationFolder("<b>", [1, 1, 0, 1]),
    );
    expect((await texts("th")).join()).toContain("Score,a,<b>,<b> − a");
    const cells = [
      "reward",
      "0.25 [0.0456, 0.699]",
      "0.75 [0.301, 0.954]",
      "+0.5 [-0.263, +0.93], within noise: of 4 rows, 2 rose and 0 fell",
    ];
    expect((await texts("td")).join()).toContain(cells.join());
  });

  it("leads with the loss of a supervised run, beside one that has logged nothing", async () => {
    const supervised = await runFolder({ "metrics.jsonl": [{ step: 1, loss: 2, entropy: 1, eval_loss: 3 }] });
    const { texts } = await open(supervised, await runFolder({ "run_config.json": {} }));
    expect(await texts(".chart h3")).toEqual(["Loss", "Entropy"]);
    expect(await texts("p")).toEqual([expect.stringContaining("--log-completions")]);
  });
});
