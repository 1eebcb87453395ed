// A chat template in Go's syntax, for Ollama. Left alone, Ollama guesses one from a short list, which loses a template's
// own system prompt and its variables. This one is cut from chats that the model's template has rendered.

import { newMarker } from "../../chat/markers.js";
import type { Renderer } from "../../chat/renderer.js";
import { badModel } from "../../common/errors.js";
import type { ChatMessage } from "../../common/messages.js";

const MARK = newMarker("turn");
const turn = (role: string, content = MARK): ChatMessage => ({ role, content });

/** Text that Go's templates or a Modelfile would act on becomes a string constant, in ASCII. */
export function literal(text: string): string {
  if (/^[\n -~]*$/.test(text) && !/["{}]/.test(text)) return text;
  const escaped = text.replace(/[^ -~]|["\\]/gu, (character) => {
    const code = character.codePointAt(0) ?? 0;
    return code > 0xffff ? `\\U${code.toString(16).padStart(8, "0")}` : `\\u${code.toString(16).padStart(4, "0")}`;
  });
  return `{{ "${escaped}" }}`;
}

/** `addedStart` is the BOS, if Ollama adds it to every prompt itself. */
export function chatTemplateFor(renderer: Renderer, systemPrompt: string | null, addedStart: string): string {
  function pieces(messages: ChatMessage[]): string[] {
    const { text } = renderer.prompt(messages);
    return text.slice(text.startsWith(addedStart) ? addedStart.length : 0).split(MARK);
  }
  const own = systemPrompt === null ? [] : [turn("system", systemPrompt)];
  const exchange = [turn("user"), turn("assistant")];
  const [ownStart = "", opening = ""] = pieces([...own, turn("user")]);
  const [start = "", afterSystem = "", beforeAnswer = "", afterAnswer = "", ...rest] = pieces([
    turn("system"),
    ...exchange,
    ...exchange,
    turn("user"),
  ]);
  if (rest.join(MARK) !== [beforeAnswer, afterAnswer, opening].join(MARK))
    throw badModel("The model's chat template does not write every turn alike, so it cannot be translated for Ollama.");
  const isLast = "eq (len (slice $.Messages $index)) 1";
  return [
    `{{ if .System }}${literal(start)}{{ .System }}${literal(afterSystem)}{{ else }}${literal(ownStart)}{{ end }}`,
    "{{ range $index, $message := .Messages }}",
    `{{ if eq .Role "user" }}{{ .Content }}{{ if ${isLast} }}${literal(opening)}{{ end }}`,
    `{{ else if eq .Role "assistant" }}{{ if ${isLast} }}${literal(opening)}{{ .Content }}`,
    `{{ else }}${literal(beforeAnswer)}{{ .Content }}${literal(afterAnswer)}{{ end }}{{ end }}{{ end }}`,
  ].join("");
}
