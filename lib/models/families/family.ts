import type { ModelSpec } from "../../../bindings/model.js";
import type { ConfigFields } from "../config-fields.js";
import type { TensorNames } from "../tensor-names.js";
import type { VisionSide } from "../vision.js";

/** Maps config.json to a list of blocks, and names their tensors. */
export interface Family {
  names: TensorNames;
  readSpec(config: ConfigFields): ModelSpec;
  /** For a vision model. `readSpec` is then given `text_config`, over these defaults. */
  textDefaults?: Record<string, unknown>;
  readVision?(config: ConfigFields, text: ConfigFields, spec: ModelSpec): VisionSide;
}
