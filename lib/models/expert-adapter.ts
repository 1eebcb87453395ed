// LoRA on experts, in the format of PEFT's `target_parameters`: each expert has its own A and B.
import type { Rows } from "../../bindings/model.js";
import { columnsOf, inModuleLayout, type NamedTensor } from "./tensor-names.js";

/** PEFT wraps the experts' module once for each adapted parameter, so the earlier one ends up under `base_layer`. */
export const EXPERTS_WRAPPER = /\.experts(\.base_layer)*$/;

interface ExpertSettings {
  r: number;
  dropout: number;
  targetParameters?: readonly string[];
}

const roleOf = (path: string) => path.replace(/^.*?\.\d+\./, "");
const matches = (path: string, target: string) => `.${inModuleLayout(path)}`.endsWith(`.${inModuleLayout(target)}`);

/** The adapter's tensors, named from the model's root, its targets in the engine, and their names in every layer. */
export function expertAdapter(
  model: readonly NamedTensor[],
  { r, dropout, targetParameters = [] }: ExpertSettings,
  refuse: (reason: string) => Error,
): { tensors: NamedTensor[]; targets: Rows[]; names: string[] | undefined } {
  const all = model.flatMap((tensor) =>
    tensor.fused && tensor.place.firstRow === 0
      ? [{ ...tensor.fused, ...tensor.place, inputs: columnsOf(tensor) }]
      : [],
  );
  const roles = [...new Set(all.map(({ path }) => roleOf(path)))];
  const unknown = targetParameters.find((target) => !all.some(({ path }) => matches(path, target)));
  if (unknown !== undefined) {
    const choices = roles.length > 0 ? `Those are ${roles.join(", ")}` : "Only experts can be, and this model has none";
    throw refuse(`${JSON.stringify(unknown)} is not a parameter that can be adapted. ${choices}`);
  }
  const chosen = all.filter(({ path }) => targetParameters.some((target) => matches(path, target)));
  if (chosen.length === 0) return { tensors: [], targets: [], names: undefined };
  const names = roles.filter((role) => chosen.some(({ path }) => roleOf(path) === role));
  const left = all.find((parameter) => names.includes(roleOf(parameter.path)) && !chosen.includes(parameter));
  if (left) throw refuse(`${left.path} is left out, but every layer must adapt the same parameters`);
  if (dropout > 0) throw refuse("as in PEFT, an adapter on experts cannot have dropout; give --lora-dropout 0");

  const tensors = chosen.flatMap(({ path, experts, outputs, inputs, bucket, slot }) => {
    const wrapper = path.replace(/\.\w+$/, ".base_layer".repeat(names.length - 1 - names.indexOf(roleOf(path))));
    const place = { bucket, firstRow: 0 };
    return [
      {
        name: `${wrapper}.lora_A.weight`,
        shape: [experts * r, inputs],
        place: { ...place, slot: `${slot}A`, rows: experts * r, transposed: false },
      },
      {
        name: `${wrapper}.lora_B.weight`,
        shape: [outputs, r * experts],
        place: { ...place, slot: `${slot}B`, rows: experts, transposed: true },
      },
    ];
  });
  const targets = new Map(chosen.map(({ slot, outputs }) => [slot, { slot, firstRow: 0, rows: outputs }]));
  return { tensors, targets: [...targets.values()], names };
}
