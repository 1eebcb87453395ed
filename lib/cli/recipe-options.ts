// A recipe's options beside the core ones: its own, its other spellings, and its defaults.
import type { Layer } from "../config/index.js";
import { FILE_KEYS, mergeLayers } from "../config/layers.js";
import { canonicalName, flagOf, squash, unknownOption } from "../config/names.js";
import { badOption, label, parseSetting } from "../config/setting.js";
import type { Recipe, RecipeCommand } from "../recipes/kit.js";

export interface ChosenRecipe {
  name: string;
  recipe: Recipe;
  own: Record<string, unknown>;
}

/** The recipe's own option, or the core one, that a key spells. Undefined for the core's own spellings. */
export function recipeName({ options, aliases }: Recipe, key: string): string | undefined {
  const named = (names: string[]) => names.find((name) => squash(name) === squash(key));
  return named(Object.keys(options)) ?? aliases[named(Object.keys(aliases)) ?? ""];
}

/** A run_config.json says which recipe wrote it, and only that one knows its options. */
export function checkRecipeOf({ source, values }: Layer, name: string | undefined): void {
  if (values.recipe === undefined || values.recipe === name) return;
  throw badOption(
    `${source} is a config of the recipe ${values.recipe}; run it as: cohort ${values.recipe} --config ${source}`,
  );
}

function splitLayer(recipe: Recipe, { source, values, spellings }: Layer): { core: Layer; own: Map<string, unknown> } {
  const core = { source, values: {} as Layer["values"], spellings: {} as Record<string, string> };
  const own = new Map<string, unknown>();
  for (const [key, value] of Object.entries(values)) {
    const [name, spelling] = [recipeName(recipe, key) ?? key, spellings?.[key] ?? key];
    if (own.has(name) || Object.hasOwn(core.values, name))
      throw badOption(`${label({ spelling, source })} and ${core.spellings[name]} are the same option; give only one`);
    core.spellings[name] = spelling;
    const option = Object.hasOwn(recipe.options, name) ? recipe.options[name] : undefined;
    if (!option && !canonicalName(name) && !["recipe", ...FILE_KEYS].includes(key)) {
      throw unknownOption(key, source, Object.keys({ ...recipe.options, ...recipe.aliases }));
    }
    if (option) own.set(name, parseSetting(option.type, { value, spelling, source, rank: 0, replayed: false }));
    else if (key !== "recipe") core.values[name] = value;
  }
  return { core, own };
}

/** `given` starts with the flags. The layers that come back hold only core options, the recipe's defaults included. */
export function chooseRecipe(
  name: string,
  recipe: Recipe,
  command: RecipeCommand,
  given: readonly Layer[],
): { chosen: ChosenRecipe; layers: Layer[] } {
  const split = given.map((layer) => splitLayer(recipe, layer));
  const valueFor = (option: string, fallback: unknown) =>
    (split.find(({ own }) => own.has(option))?.own ?? new Map([[option, fallback]])).get(option);
  const own = Object.fromEntries(
    Object.entries(recipe.options).map(([option, { default: fallback }]) => [option, valueFor(option, fallback)]),
  );
  const layers = split.map(({ core }) => core);

  const { settings } = mergeLayers(layers);
  const isGiven = (option: string) => (own[option] ?? settings.get(option)?.value ?? null) !== null;
  const missing = recipe.required.filter(
    (option) => !isGiven(option) && !(command === "eval" && option === "data" && isGiven("eval_data")),
  );
  const spelled = (option: string) =>
    flagOf(Object.keys(recipe.aliases).find((alias) => recipe.aliases[alias] === option) ?? option);
  if (missing.length > 0) throw badOption(`missing ${missing.map(spelled).join(", ")}`);

  if (command === "eval") layers.splice(1, 0, { source: `${name} eval`, values: recipe.evaluatesWith });
  return {
    chosen: { name, recipe, own },
    layers: [...layers, { source: `default of ${name}`, values: recipe.defaults }],
  };
}
