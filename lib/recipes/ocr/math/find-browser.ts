import { accessSync, constants, statSync } from "node:fs";
import { createRequire } from "node:module";
import { delimiter, join } from "node:path";

export const BROWSER_VARIABLE = "COHORT_CHROMIUM";

// Ubuntu's chromium-browser comes last, because it may be only a script that asks for a snap.
const COMMANDS = ["chromium", "google-chrome-stable", "google-chrome", "chrome", "chromium-browser"];
const MAC_APPS = ["Chromium", "Google Chrome"].map((name) => `/Applications/${name}.app/Contents/MacOS/${name}`);

function isProgram(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return statSync(path).isFile();
  } catch {
    return false;
  }
}

function hasDriver(): boolean {
  try {
    return Boolean(createRequire(import.meta.url).resolve("playwright-core"));
  } catch {
    return false;
  }
}

function search(chosen: string | undefined, searchPath: string): BrowserSearch {
  const without = (why: string) => ({ notice: `Math tests compare only MathML, not layout, because ${why}.` });
  if (chosen === "none") return without(`${BROWSER_VARIABLE} is "none"`);
  const folders = searchPath.split(delimiter).filter(Boolean);
  const onPath = (command: string) => folders.map((folder) => join(folder, command));
  const path = (chosen ? [chosen, ...onPath(chosen)] : [...COMMANDS.flatMap(onPath), ...MAC_APPS]).find(isProgram);
  if (!path && chosen) return without(`${BROWSER_VARIABLE} names ${chosen}, which is not a program`);
  if (!path) {
    const advice = `install one (on Debian: apt install chromium), or give its path in ${BROWSER_VARIABLE}`;
    return without(`no Chromium or Chrome was found; ${advice}`);
  }
  return hasDriver()
    ? { path }
    : without("playwright-core is missing; install it with: npm install --include=optional");
}

export type BrowserSearch = { path: string; notice?: undefined } | { path?: undefined; notice: string };

const searches = new Map<string, BrowserSearch>();

/** The browser for the layout rule, or else a line that says why there is none. Starts nothing. */
export function findBrowser(): BrowserSearch {
  const { [BROWSER_VARIABLE]: chosen, PATH = "" } = process.env;
  const key = JSON.stringify([chosen, PATH]);
  const found = searches.get(key) ?? search(chosen, PATH);
  searches.set(key, found);
  return found;
}
