import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { CohortError } from "../shared/errors.js";
import { readTextFile } from "../shared/text-file.js";

/** What the environment says about the hub, read as Python's huggingface_hub reads it. */
export interface HubSettings {
  /** Has no slash at its end. */
  endpoint: string;
  token: string | undefined;
  timeoutMs: number;
  proxies: { httpProxy: string; httpsProxy: string; noProxy: string };
}

function expandPath(path: string, env: NodeJS.ProcessEnv): string {
  return resolve(path.replace(/^~(?=$|[/\\])/, () => env.HOME || homedir()));
}

function hubHome(env: NodeJS.ProcessEnv): string {
  return env.HF_HOME || join(env.XDG_CACHE_HOME || "~/.cache", "huggingface");
}

export function cacheRoot(env: NodeJS.ProcessEnv): string {
  return expandPath(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(hubHome(env), "hub"), env);
}

export function isOffline(env: NodeJS.ProcessEnv): boolean {
  return /^(1|on|yes|true)$/i.test(env.HF_HUB_OFFLINE ?? "");
}

async function findToken(env: NodeJS.ProcessEnv): Promise<string | undefined> {
  const file = expandPath(env.HF_TOKEN_PATH || join(hubHome(env), "token"), env);
  const token = (env.HF_TOKEN || (await readTextFile(file).catch(() => ""))).trim();
  if (/[^!-~]/.test(token)) {
    const place = env.HF_TOKEN ? "HF_TOKEN" : file;
    throw new CohortError("BAD_OPTION", `The token in ${place} has a space or an odd character in it. Copy it again.`);
  }
  return token || undefined;
}

/** The value stays out of the message, since an address may hold a password. */
function webAddress(name: string, value: string): URL {
  const url = URL.canParse(value) ? new URL(value) : undefined;
  if (url?.protocol === "http:" || url?.protocol === "https:") return url;
  throw new CohortError("BAD_OPTION", `${name} must be an address that starts with http:// or https://.`);
}

function proxyOf(env: NodeJS.ProcessEnv, name: string): string {
  const value = env[name.toLowerCase()] || env[name];
  return value ? webAddress(name, value.includes("://") ? value : `http://${value}`).href : "";
}

export async function readSettings(env: NodeJS.ProcessEnv): Promise<HubSettings> {
  const { origin, pathname } = webAddress("HF_ENDPOINT", env.HF_ENDPOINT || "https://huggingface.co");
  const seconds = Number(env.HF_HUB_DOWNLOAD_TIMEOUT || 10);
  if (!(seconds > 0 && Number.isFinite(seconds))) {
    throw new CohortError("BAD_OPTION", "HF_HUB_DOWNLOAD_TIMEOUT must be a number of seconds above 0.");
  }
  return {
    endpoint: origin + pathname.replace(/\/+$/, ""),
    token: await findToken(env),
    timeoutMs: Math.ceil(seconds * 1000),
    proxies: {
      httpProxy: proxyOf(env, "HTTP_PROXY"),
      httpsProxy: proxyOf(env, "HTTPS_PROXY"),
      noProxy: env.no_proxy || env.NO_PROXY || "",
    },
  };
}
