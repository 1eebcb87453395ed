// `cohort-rl/utils`: the helpers that the built-in recipes use. Whatever is exported here is kept in every later release.
import "./trainer/tidy-globals.js";

export { parseTurn } from "./chat/tool-calls.js";
export { located, messageOf } from "./common/errors.js";
export { counted, excerpt, printable } from "./common/format.js";
export { pairedDifference, shareInterval } from "./common/intervals.js";
export { appendLines, dropLinesAfter } from "./common/json-lines.js";
export { permutation, randomFrom, seedFrom } from "./common/random.js";
export { show } from "./common/secrets.js";
export { readTextFile } from "./common/text-file.js";
export { at, chunks, isRecord, sum } from "./common/values.js";
export type { Layer } from "./config/layers.js";
export { type NumericColumn, readNumericTable } from "./data/numeric-table.js";
export { listColumns } from "./data/prompts.js";
export { isHousekeeping } from "./runs/output-folder.js";
export { runConfigJson, trainingDifferences, valueDifferences } from "./runs/run-config.js";
export { resolveConfig } from "./trainer/config.js";
export {
  accumulationFor,
  columnValue,
  dataName,
  parseJson,
  readRows,
  usesLora,
  writeJson,
} from "./trainer/recipe-utils.js";
