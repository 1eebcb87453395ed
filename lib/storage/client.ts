// The AWS SDK, which is optional and is loaded only for a run that uploads.
import type { S3Client, S3ClientConfig } from "@aws-sdk/client-s3";
import { CohortError, messageOf } from "../shared/errors.js";

export type Sdk = typeof import("@aws-sdk/client-s3") & Pick<typeof import("@aws-sdk/lib-storage"), "Upload">;

const ATTEMPTS = 5;
const NODE_WARNING_OFF = "AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED";
/** Without a logger, the SDK writes its warnings to the console. */
const SILENT = { debug() {}, info() {}, warn() {}, error() {} };

export async function loadSdk(): Promise<Sdk> {
  try {
    return { ...(await import("@aws-sdk/client-s3")), Upload: (await import("@aws-sdk/lib-storage")).Upload };
  } catch (cause) {
    const remedy = "Install it with: npm install @aws-sdk/client-s3 @aws-sdk/lib-storage";
    const reason = messageOf(cause).split("\n")[0];
    throw new CohortError("BAD_OPTION", `--s3-save-path needs the AWS SDK (${reason}). ${remedy}`, { cause });
  }
}

/** On Node 20 the first client prints a warning about later releases of the SDK, and only a variable stops it. */
function quietClient(sdk: Sdk, config: S3ClientConfig): S3Client {
  const before = process.env[NODE_WARNING_OFF];
  process.env[NODE_WARNING_OFF] = "true";
  try {
    return new sdk.S3Client({ ...config, logger: SILENT });
  } finally {
    if (before === undefined) delete process.env[NODE_WARNING_OFF];
    else process.env[NODE_WARNING_OFF] = before;
  }
}

/** A request fails once its server has been silent for `timeout` milliseconds. */
export async function openClient(sdk: Sdk, timeout: number): Promise<S3Client> {
  const { config: found } = quietClient(sdk, {});
  const hasEndpoint = (await found.serviceConfiguredEndpoint?.()) !== undefined;
  return quietClient(sdk, {
    region: await found.region().catch(() => "us-east-1"),
    followRegionRedirects: !hasEndpoint,
    // Few servers of one's own have a host name for each bucket.
    forcePathStyle: hasEndpoint,
    // Many servers refuse AWS's newer checksums. The signature covers each part's SHA-256 anyway.
    requestChecksumCalculation: "WHEN_REQUIRED",
    responseChecksumValidation: "WHEN_REQUIRED",
    maxAttempts: ATTEMPTS,
    requestHandler: { connectionTimeout: timeout, socketTimeout: timeout },
  });
}
