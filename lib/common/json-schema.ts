import { z } from "zod";

/** A schema that uses more than zod knows accepts everything. */
export function validatorOf(schema: Record<string, unknown>): z.ZodType {
  try {
    return z.fromJSONSchema(schema);
  } catch {
    return z.unknown();
  }
}
