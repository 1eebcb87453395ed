// One tree for all the orders in which a formula's terms and factors can be written.
import { formatExpression } from "./format.js";
import { binary, chain, type Expression, INVERSES, type Link } from "./tree.js";

function linksOf(operator: keyof typeof INVERSES, node: Expression, isInverse: boolean): Link[] {
  if (node.kind !== "binary" || (node.operator !== operator && node.operator !== INVERSES[operator]))
    return [{ node: canonical(node), isInverse }];
  const flips = node.operator !== operator;
  return [...linksOf(operator, node.left, isInverse), ...linksOf(operator, node.right, isInverse !== flips)];
}

/** Nothing is merged or cancelled, and the constants stay the same objects. */
export function canonical(node: Expression): Expression {
  if ("operand" in node) return { ...node, operand: canonical(node.operand) };
  if (node.kind !== "binary") return node;
  if (node.operator === "**") return binary("**", canonical(node.left), canonical(node.right));
  const operator = node.operator === "+" || node.operator === "-" ? "+" : "*";
  const keyed = linksOf(operator, node, false).map((link) => ({
    ...link,
    key: `${Number(link.isInverse)}${formatExpression(link.node)}`,
  }));
  return chain(
    operator,
    keyed.sort((a, b) => Number(a.key > b.key) - Number(a.key < b.key)),
  );
}
