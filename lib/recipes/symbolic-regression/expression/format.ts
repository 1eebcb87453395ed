import { type Arithmetic, type Expression, withConstants } from "./tree.js";

const SHOWN_DIGITS = 6;
const [SUM, PRODUCT, UNARY, POWER, ATOM] = [0, 1, 2, 3, 4];
const LEVELS: Record<Arithmetic, number> = { "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "**": POWER };

function levelOf(node: Expression): number {
  if (node.kind === "binary") return LEVELS[node.operator];
  return node.kind === "negation" ? UNARY : ATOM;
}

/** Text that parses back to the same tree, with no needless parentheses. */
export function formatExpression(expression: Expression, spell: (value: number) => string = String): string {
  const atLeast = (level: number, node: Expression) => (levelOf(node) < level ? `(${text(node)})` : text(node));

  function text(node: Expression): string {
    switch (node.kind) {
      case "number":
        return spell(node.value);
      case "constant":
        return "C";
      case "variable":
        return `x_${node.index}`;
      case "negation":
        return `-${atLeast(UNARY, node.operand)}`;
      case "call":
        return `${node.name}(${text(node.operand)})`;
      case "binary": {
        const { operator, left, right } = node;
        if (operator === "**") {
          // Without parentheses, a free constant here would be read as 2.
          const first = right.kind === "binary" && right.operator === "**" ? right.left : right;
          return `${atLeast(ATOM, left)}**${first.kind === "constant" ? `(${text(right)})` : atLeast(UNARY, right)}`;
        }
        const level = LEVELS[operator];
        return `${atLeast(level, left)}${level === SUM ? ` ${operator} ` : operator}${atLeast(level + 1, right)}`;
      }
    }
  }
  return text(expression);
}

/** For people: the constants are written in and rounded, and two signs in a row become one. */
export function formatFitted(expression: Expression, constants: readonly number[]): string {
  const spell = (value: number) => String(Number(value.toPrecision(SHOWN_DIGITS)));
  return formatExpression(withConstants(expression, constants), spell).replaceAll("+ -", "- ").replaceAll("- -", "+ ");
}
