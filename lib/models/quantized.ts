// Which of a quantised model's parameters stay quantised in memory. Any other gets its dequantised values as it loads.
import type { ModelSpec, Quantization } from "../../bindings/model.js";
import type { Region } from "../../bindings/types.js";
import { addon } from "../common/addon.js";
import { at, groupBy } from "../common/values.js";
import { columnsOf, type NamedTensor } from "./tensor-names.js";

export const NF4: Quantization = { format: "nf4", block: 64 };

/** The kernels need each row to be whole blocks, of a multiple of 64 values. */
const suits = ({ block }: Quantization, columns: number) => block % NF4.block === 0 && columns % block === 0;

function quantizationOf({ quantizes, quantization, transposed }: Region): Quantization | undefined {
  if (quantizes || quantization?.format === "nf4") return NF4;
  return quantization && { format: "fp8", block: transposed ? quantization.blockRows : quantization.blockColumns };
}

/** A parameter stays quantised if all of its tensors are quantised alike. */
export function quantizedAsStored(
  spec: ModelSpec,
  tensors: readonly NamedTensor[],
  regions: readonly Region[],
): ModelSpec {
  const all = tensors.map((tensor, index) => {
    const own = quantizationOf(at(regions, index));
    return { ...tensor.place, own: tensor.isProjection && own && suits(own, columnsOf(tensor)) ? own : undefined };
  });
  const quantized = [...groupBy(all, ({ bucket, slot }) => `${bucket} ${slot}`).values()].flatMap((parts) => {
    const { bucket, slot, own } = at(parts, 0);
    const areAlike = parts.every((part) => part.own?.format === own?.format && part.own?.block === own?.block);
    return own && areAlike ? [{ bucket, slot, ...own }] : [];
  });
  return { ...spec, quantized };
}

/** The same without the weights' files, if every linear layer is quantised. Published FP8 leaves out a vision tower. */
export function quantizedThroughout(spec: ModelSpec, quantization: Quantization): ModelSpec {
  const quantized = addon()
    .describeModel(spec)
    .slice(0, quantization.format === "fp8" ? 1 + spec.layers.length : undefined)
    .flatMap(({ parameters }, bucket) =>
      parameters
        .filter(
          ({ isProjection, slot, shape }) => isProjection && slot !== "embedding" && suits(quantization, at(shape, 1)),
        )
        .map(({ slot }) => ({ bucket, slot, ...quantization })),
    );
  return { ...spec, quantized };
}
