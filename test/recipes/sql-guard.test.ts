// What the SQL agent's tools show, and what no query can do, on databases that the tests make.
import { readdirSync, readFileSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { DatabaseSync } from "@photostructure/sqlite";
import { expect, it } from "vitest";
import { scratchFolder } from "../support/scratch.js";
import { episode } from "./support.js";

const NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)";

async function setUp({ journal = "delete", timeout = undefined, more = "", ...options } = {}) {
  const db_dir = join(await scratchFolder(), "50% #1?");
  const folder = join(db_dir, "shop");
  await mkdir(folder, { recursive: true });
  const database = new DatabaseSync(join(folder, "shop.sqlite"));
  database.exec(`PRAGMA journal_mode = ${journal};
    CREATE TABLE item (id INTEGER, name TEXT, price REAL, photo BLOB);
    ${NUMBERS} INSERT INTO item SELECT i, 'item ' || i, nullif(i, 2), x'0102' FROM n LIMIT 30;
    CREATE TABLE "odd ""name" (a); ${more}`);
  database.close();
  const filesNow = () =>
    readdirSync(db_dir, { recursive: true }).map((name) => [
      name,
      name.endsWith("sqlite") && readFileSync(join(db_dir, name)),
    ]);
  const before = filesNow();
  const played = await episode("shop", "SELECT count(*) FROM item", { db_dir, step_budget: 100, ...options }, timeout);
  return { ...played, folder, isUntouched: () => expect(filesNow()).toEqual(before) };
}

it.for(["delete", "wal"])("changes, creates and attaches no file, with a journal of %s", async (journal) => {
  const { query, folder, isUntouched } = await setUp({ journal });
  const other = join(folder, "other.db");
  for (const sql of [
    "DELETE FROM item",
    "WITH a AS (SELECT 1) DELETE FROM item",
    "WITH a AS (SELECT 1) INSERT INTO item (id) SELECT * FROM a RETURNING id",
    "/* SELECT */ DROP TABLE item",
    "SELECT 1; DROP TABLE item",
    "SELECT '\\'; DROP TABLE item; --'",
    "SELECT 1\0; DROP TABLE item",
    `VACUUM INTO '${other}'`,
    `ATTACH '${other}' AS other`,
    "PRAGMA journal_mode = off",
    "SELECT * FROM pragma_database_list",
    `SELECT load_extension('${other}')`,
    `SELECT writefile('${other}', 'a')`,
    "CREATE TEMP TABLE a AS SELECT 1",
    "",
  ]) {
    expect(await query(sql), sql).toMatchObject({ text: expect.stringMatching(/^Error: /), done: false, faults: [] });
  }
  expect((await query("-- all; of them\nselect count(*) AS \"n;\" FROM item WHERE name != ';' ; /* end")).text).toBe(
    "n;\n30",
  );
  isUntouched();
});

it("stops a query at its limits of time and memory, and goes on", async () => {
  const { query, isUntouched } = await setUp({ timeout: 3 });
  for (const [sql, error] of [
    [`${NUMBERS} SELECT count(*) FROM n`, /deadline of 3 s/],
    [`${NUMBERS} SELECT zeroblob(900000) || i FROM n ORDER BY -i`, /memory|deadline/],
    ["SELECT zeroblob(1000000000)", /too big/],
    [`${NUMBERS} SELECT hex(zeroblob(400000)) FROM n`, /too large/],
  ]) {
    expect(await query(sql), sql).toMatchObject({
      text: expect.stringMatching(error),
      reward: -0.005,
      done: false,
      faults: [],
    });
  }
  expect((await query(`${NUMBERS} SELECT i FROM n`)).text).toMatch(/\n20\n\(over 9980 more rows not shown\)$/);
  isUntouched();
});

it("shows columns, samples and results", async () => {
  const { describe, sample, query } = await setUp();
  expect((await describe(" ITEM ")).text).toBe("item (30 rows): id INTEGER, name TEXT, price REAL, photo BLOB");
  expect((await sample('odd "name')).text).toBe("a\n(no rows)");
  const lines = (await sample("item")).text.split("\n");
  expect(lines).toHaveLength(6);
  expect(lines.slice(0, 3)).toEqual([
    "id | name | price | photo",
    "1 | item 1 | 1.0 | <blob of 2 bytes>",
    "2 | item 2 | NULL | <blob of 2 bytes>",
  ]);
  expect((await query("SELECT id FROM item")).text).toMatch(/\n20\n\(10 more rows not shown\)$/);
  expect((await query("SELECT 9007199254740993 AS a, 1 AS a")).text).toBe("a | a\n9007199254740993 | 1");
  expect((await query("SELECT hex(zeroblob(5000))")).text).toHaveLength(2000);
});

it("reads generated columns and full-text tables, and passes over a broken view", async () => {
  const more =
    "CREATE TABLE g (a, b AS (a + 1)); CREATE VIEW stale AS SELECT * FROM gone; CREATE VIRTUAL TABLE f USING fts5(t); INSERT INTO f VALUES ('x y')";
  const { describe, query } = await setUp({ more });
  expect((await describe("g")).text).toBe("g (0 rows): a, b");
  expect((await query("SELECT t FROM f WHERE f MATCH 'y'")).text).toBe("t\nx y");
  expect(await describe("stale")).toMatchObject({ text: expect.stringContaining("no table"), failedCalls: 1 });
});

it("counts every call but the answer against the budget, and runs only a turn's first", async () => {
  const { send, answer, restart } = await setUp({ step_budget: 4 });
  const wrongCalls = [
    { name: "", arguments: {}, error: "bad JSON" },
    { name: "drop", arguments: {} },
    { name: "answer", arguments: {} },
  ];
  const right = { name: "answer", arguments: { value: "30", sql: null } };
  for (const last of [right, wrongCalls[0]]) {
    for (const call of wrongCalls)
      expect(await send(call, right)).toMatchObject({
        reward: -0.005,
        done: false,
        text: expect.stringMatching(/^Error/),
      });
    expect(await send(last)).toMatchObject({ done: true, metrics: { correctness: Number(last === right) } });
    restart();
  }
  expect(await send()).toMatchObject({ done: true, reward: 0 });
  expect(await answer("")).toMatchObject({ done: true, reward: 0 });
});
