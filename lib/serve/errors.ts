// Failures as OpenAI's API reports them.
import type { z } from "zod";
import { CohortError, messageOf } from "../common/errors.js";
import { presentable } from "../common/secrets.js";
import { isRecord } from "../common/values.js";

export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
    readonly code: string | null = null,
    readonly param: string | null = null,
  ) {
    super(message);
  }

  get body() {
    const { status, message, param, code } = this;
    const type = status >= 500 ? "server_error" : status === 429 ? "rate_limit_error" : "invalid_request_error";
    return { message, type, param, code };
  }
}

export const badRequest = (param: string, message: string, code = "invalid_value") =>
  new ApiError(400, message, code, param);

export function apiErrorOf(error: unknown): ApiError {
  if (error instanceof ApiError) return error;
  if (error instanceof CohortError && error.code.startsWith("BAD_")) return new ApiError(400, error.message);
  // Fastify's own, such as for a body that is too large or is not JSON.
  const status = isRecord(error) && typeof error.statusCode === "number" ? error.statusCode : 500;
  return new ApiError(status, presentable(messageOf(error)));
}

/** In a union, the branch that got furthest is the one that the caller meant. */
function deepest(issue: z.core.$ZodIssue): z.core.$ZodIssue {
  const inner = issue.code === "invalid_union" ? issue.errors.flat().map(deepest) : [];
  const [best] = inner.sort((a, b) => b.path.length - a.path.length);
  return best?.path.length ? { ...best, path: [...issue.path, ...best.path] } : issue;
}

export function readBody<Body>(schema: z.ZodType<Body>, body: unknown): Body {
  const { data, error } = schema.safeParse(body);
  const [first] = error?.issues ?? [];
  if (!first) return data as Body;
  const issue = deepest(first);
  if (issue.code === "unrecognized_keys") {
    const param = [...issue.path, issue.keys[0]].join(".");
    throw badRequest(param, `The parameter ${param} is not supported.`, "unknown_parameter");
  }
  const param = issue.path.join(".");
  throw badRequest(param, `${param || "The body"}: ${issue.message}.`);
}
