// The short form: only tools. The episode ends at the first turn without a call, and --reward scores that turn.
const twoNumbers = {
  type: "object",
  properties: { a: { type: "number" }, b: { type: "number" } },
  required: ["a", "b"],
};

export default [
  { name: "add", description: "a + b", parameters: twoNumbers, run: ({ a, b }) => a + b },
  { name: "multiply", description: "a * b", parameters: twoNumbers, run: ({ a, b }) => a * b },
];
