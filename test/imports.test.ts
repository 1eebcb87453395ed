// Imports point one way: docs/architecture.md says what each folder is for.
import { readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, it } from "vitest";

/** A folder may import those of earlier rows, types included. */
const LAYERS = [
  ["scripts"],
  ["bindings"],
  ["common"],
  ["distributed", "chat"],
  ["models"],
  ["data"],
  ["config"],
  ["policy"],
  ["serve"],
  ["rollout"],
  ["algorithms"],
  ["runs"],
  ["trainer"],
  ["index.js", "utils.js"],
  ["recipes"],
  ["cli"],
];

const filesIn = (folder, ending) =>
  readdirSync(folder, { recursive: true }).flatMap((name) => (ending.test(name) ? [join(folder, name)] : []));
const linksIn = (files, pattern, resolve) =>
  files.flatMap((file) =>
    [...readFileSync(file, "utf8").matchAll(pattern)].map(([, path]) => [file, resolve(file, path)]),
  );

const imports = linksIn(
  [...filesIn("lib", /\.ts$/), ...filesIn("bindings", /\.ts$/), ...filesIn("scripts/setup", /\.js$/)],
  /(?:from |import |import\()"(\.[^"]+)"/g,
  (file, path) => join(dirname(file), path),
);
const folderOf = (path) =>
  path
    .replace(/^lib\//, "")
    .replace(/^(index|utils)\.ts$/, "$1.js")
    .split("/")[0];
const layerOf = (path) => LAYERS.findIndex((folders) => folders.includes(folderOf(path)));

it("imports only from lower layers", () => {
  expect(imports.length).toBeGreaterThan(1000);
  expect(imports.flat().filter((path) => layerOf(path) < 0)).toEqual([]);
  expect(imports.filter(([from, to]) => folderOf(from) !== folderOf(to) && layerOf(to) >= layerOf(from))).toEqual([]);
});

it("has no import cycle between the files of lib", () => {
  const [cycles, visited] = [[], new Set()];
  function visit(file, path) {
    if (path.includes(file)) cycles.push([...path.slice(path.indexOf(file)), file].join(" -> "));
    if (visited.has(file)) return;
    visited.add(file);
    for (const [from, to] of imports) if (from === file) visit(to.replace(/\.js$/, ".ts"), [...path, file]);
  }
  for (const file of filesIn("lib", /\.ts$/)) visit(file, []);
  expect(cycles).toEqual([]);
});

it("has at most 14 folders in lib", () => {
  const folders = readdirSync("lib", { withFileTypes: true }).filter((entry) => entry.isDirectory());
  expect(folders.length).toBeLessThanOrEqual(14);
});

it("gives a recipe only the public entries", () => {
  const recipeOf = (path) => /^lib\/recipes\/([^/]+)\//.exec(path)?.[1];
  const isAllowed = ([from, to]) => recipeOf(to) === recipeOf(from) || ["lib/index.js", "lib/utils.js"].includes(to);
  expect(imports.filter((link) => recipeOf(link[0]) && !isAllowed(link))).toEqual([]);
  expect(readdirSync("lib/recipes").filter((name) => name.endsWith(".ts"))).toEqual(["index.ts"]);
});

it("names a recipe only in lib/recipes and in the command's list of recipes", () => {
  const names = readdirSync("lib/recipes").filter((name) => name !== "index.ts");
  const pattern = new RegExp(`\\b(${names.join("|").replaceAll("-", ".?")})\\b`, "i");
  const core = filesIn("lib", /\.ts$/).filter((file) => !file.startsWith("lib/recipes/"));
  expect(core.filter((file) => pattern.test(readFileSync(file, "utf8")))).toEqual(["lib/cli/arguments.ts"]);
});

it("keeps Node out of the engine, and the engine out of its kernels", () => {
  const includes = linksIn(filesIn("native", /\.(cpp|h|cuh?)$/), /#include ["<](.*)[">]/g, (_, path) => path);
  expect(includes.length).toBeGreaterThan(100);
  expect(includes.filter(([, to]) => /^(bindings\/|napi|node|uv\.h|v8)/.test(to))).toEqual([]);
  const isAbove = (path) => /^native\/(engine|(model|sampler|loss|optim|io|vision|distributed)\/)/.test(path);
  expect(includes.filter(([from, to]) => from.startsWith("native/kernels/") && isAbove(to))).toEqual([]);
});
