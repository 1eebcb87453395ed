// Sees a whole group, and shares a reward of 1 among the completions that say the same.
export const group = true;

export default function variety(inputs: { completion: string }[]): number[] {
  const texts = inputs.map(({ completion }) => completion.trim().toLowerCase());
  return texts.map((text) => 1 / texts.filter((other) => other === text).length);
}
