import { expect, it } from "vitest";
import { compileBounded } from "../../lib/chat/chat-template.js";

// The expected texts are those of Python's Jinja.
it.for([
  ["{{ true }} {{ none }} {{ missing }}|{{ false | string }} {{ none | string }}", "True None |False None"],
  ["{{ 'a' ~ true ~ none ~ missing ~ [1] }}", "aTrueNone[1]"],
  ["{{ {'a': [1.5, none], 'b': (1, 'c')} }}", "{'a': [1.5, None], 'b': (1, 'c')}"],
  ["{{ texts | string }}", `["it's", '\\'"', 'é \\n\\\\\\xa0\\u200b\\U000e0001']`],
  ["{{ padded | trim }}{{ missing | trim }}", "a\ufeff"],
  ["{% for key, value in missing | items %}{{ key }}{% endfor %}.", "."],
  ["{% for key in ['a', 'b', 'c'] | reject('in', ['b']) %}{{ key }}{% endfor %}", "ac"],
])("renders %s", ([source, wanted]) => {
  const variables = { texts: ["it's", `'"`, "é \n\\\u00a0\u200b\u{e0001}"], padded: "\u001f \u0085a\ufeff\n" };
  expect(compileBounded(source)(variables)).toBe(wanted);
});
