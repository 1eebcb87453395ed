// Divides a turn's text into reasoning, content and calls, and passes on each piece once nothing later can change it.
import { stripMarkers } from "../chat/markers.js";
import { templateData } from "../chat/messages.js";
import { CALL, END_THINK, THINK } from "../chat/tool-calls.js";
import { newId } from "./fields.js";
import type { ChatPrompt } from "./prompter.js";
import type { Answer, ChatRequest, Delta } from "./types.js";

export interface ReadAnswer extends Pick<Answer, "reasoning" | "content" | "calls"> {
  /** A stop string of the request was cut off, so the client has not seen all that was sampled. */
  wasStopped: boolean;
  /** The calls that could not be read. They are left in the content. */
  malformedCalls: number;
}

/** The length of the longest end of `text` that may grow into `mark`. */
function begunLength(text: string, mark: string): number {
  let length = Math.min(mark.length - 1, text.length);
  while (length > 0 && !text.endsWith(mark.slice(0, length))) length--;
  return length;
}

const upTo = (text: string, marks: readonly string[]) =>
  text.slice(0, Math.min(...marks.map((mark) => text.indexOf(mark)).filter((index) => index >= 0)));

export class AnswerReader {
  private text = "";
  private readonly sent = { reasoning: "", content: "" };

  constructor(
    private readonly prompt: Pick<ChatPrompt, "renderer" | "startsInThinking" | "readsCalls">,
    private readonly request: Pick<ChatRequest, "stop">,
    private readonly onDelta: (delta: Delta) => void,
  ) {}

  add(piece: string): void {
    const { renderer, startsInThinking, readsCalls } = this.prompt;
    const { stop } = this.request;
    this.text += piece;
    const text = upTo(this.text, stop);
    const held = Math.max(...[THINK, END_THINK, CALL, ...stop].map((mark) => begunLength(text, mark)));
    const { thinking, reply } = renderer.read(text.slice(0, text.length - held), startsInThinking);
    // Whether something is a call is known only at the end. In some templates a call is a turn of bare JSON.
    const content = !readsCalls ? reply : /^\s*\{/.test(reply) ? "" : upTo(reply, [CALL]);
    this.send({ reasoning: thinking.trim(), content: content.trim() }, false);
  }

  /** `whole` is all the text, including what `add` has had. */
  finish(whole: string, isCut: boolean): ReadAnswer {
    const { renderer, startsInThinking, readsCalls } = this.prompt;
    const text = upTo(whole, this.request.stop);
    const { thinking, reply, calls: found, isGarbled } = renderer.read(text, startsInThinking);
    const valid = found.filter(({ error }) => error === undefined);
    const calls = readsCalls && valid.length === found.length ? valid : [];
    const content = calls.length > 0 ? renderer.read(reply, false).content : reply;
    const parts = { reasoning: thinking.trim(), content: content.trim() };
    this.send(parts, true);
    return {
      ...parts,
      calls: calls.map(({ name, arguments: given }) => ({
        id: newId("call_"),
        name,
        // This keeps the digits of a number that a double would round.
        arguments: stripMarkers(JSON.stringify(templateData(given, String))),
      })),
      wasStopped: text.length < whole.length,
      malformedCalls: readsCalls && !isCut ? found.length - valid.length + Number(isGarbled === true) : 0,
    };
  }

  private send(parts: typeof this.sent, isLast: boolean): void {
    for (const kind of ["reasoning", "content"] as const) {
      const [sent, now] = [this.sent[kind], parts[kind]];
      // A closing think tag without an opening one turns sent content into thinking. The real content then follows it.
      const text = now.startsWith(sent) ? now.slice(sent.length) : isLast ? now : "";
      if (text === "") continue;
      this.sent[kind] = now;
      this.onDelta({ kind, text });
    }
  }
}
