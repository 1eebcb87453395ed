import type { Recipe } from "./kit.js";
import { ocr } from "./ocr/recipe.js";
import { selfPlay } from "./self-play/recipe.js";
import { sqlAgent } from "./sql-agent/recipe.js";
import { symbolicRegression } from "./symbolic-regression/recipe.js";
import { videoQa } from "./video-qa/recipe.js";

export const RECIPES: ReadonlyMap<string, Recipe> = new Map<string, Recipe>([
  ["sql-agent", sqlAgent],
  ["video-qa", videoQa],
  ["ocr", ocr],
  ["self-play", selfPlay],
  ["symbolic-regression", symbolicRegression],
]);
