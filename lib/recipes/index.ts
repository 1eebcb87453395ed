import type { Recipe } from "./kit.js";
import { sqlAgent } from "./sql-agent/recipe.js";

export const RECIPES: ReadonlyMap<string, Recipe> = new Map<string, Recipe>([["sql-agent", sqlAgent]]);
