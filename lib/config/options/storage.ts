import { z } from "zod";
import { option } from "../option.js";
import { nullable, type ValueType } from "../value-types.js";

const S3_PATH = /^s3:\/\/[a-z0-9][\w.-]{0,254}(\/[^/\\?#\p{Cc}]+)*\/?$/iu;
const DOT_SEGMENT = /\/\.\.?(\/|$)/;

const s3Path: ValueType<string> = {
  schema: z.string().refine((path) => S3_PATH.test(path) && !DOT_SEGMENT.test(path)),
  expected: "a path such as s3://bucket/prefix",
};

export const storageOptions = {
  s3_save_path: option(
    nullable(s3Path),
    null,
    "Upload checkpoints, logs and the model here in the background, and resume from here. Keys, region and endpoint come from AWS's usual variables and files.",
  ),
};
