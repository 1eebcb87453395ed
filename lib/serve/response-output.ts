// Builds a response's output items from an answer's pieces, and sends the events that describe each.
import { newId } from "./fields.js";
import type { Item } from "./response-items.js";
import type { AnswerCall, Delta } from "./types.js";

export type OutputItem = Item & { id: string; status?: string };
type Send = (type: string, fields: object) => void;

const outputText = (text: string) => ({ type: "output_text" as const, text, annotations: [], logprobs: [] });
const summaryText = (text: string) => ({ type: "summary_text", text });

/** Reasoning goes in `summary`, which is the part that every SDK reads and sends back. */
const KINDS = {
  content: {
    prefix: "msg_",
    partEvent: "response.content_part",
    textEvent: "response.output_text",
    place: { content_index: 0, logprobs: [] },
    part: outputText,
    item: (texts: string[]): Item => ({ type: "message", role: "assistant", content: texts.map(outputText) }),
  },
  reasoning: {
    prefix: "rs_",
    partEvent: "response.reasoning_summary_part",
    textEvent: "response.reasoning_summary_text",
    place: { summary_index: 0 },
    part: summaryText,
    item: (texts: string[]): Item => ({ type: "reasoning", summary: texts.map(summaryText) }),
  },
};

export class ResponseOutput {
  readonly items: OutputItem[] = [];
  private open: (Delta & { id: string }) | undefined;

  constructor(private readonly send: Send) {}

  addText({ kind, text }: Delta): void {
    const { prefix, partEvent, textEvent, part, item } = KINDS[kind];
    if (this.open?.kind !== kind) {
      this.closeText();
      this.open = { kind, text: "", id: newId(prefix) };
      this.begin({ ...item([]), id: this.open.id });
      this.sendPart(`${partEvent}.added`, { part: part("") });
    }
    this.open.text += text;
    this.sendPart(`${textEvent}.delta`, { delta: text });
  }

  closeText(status = "completed"): void {
    if (!this.open) return;
    const { kind, text, id } = this.open;
    const { partEvent, textEvent, part, item } = KINDS[kind];
    this.sendPart(`${textEvent}.done`, { text });
    this.sendPart(`${partEvent}.done`, { part: part(text) });
    this.open = undefined;
    this.end({ ...item([text]), id, status });
  }

  addCall({ id: callId, name, arguments: given }: AnswerCall): void {
    const item = { type: "function_call" as const, id: newId("fc_"), call_id: callId, name };
    const place = { item_id: item.id, output_index: this.items.length };
    this.begin({ ...item, arguments: "" });
    this.send("response.function_call_arguments.delta", { ...place, delta: given });
    this.send("response.function_call_arguments.done", { ...place, name, arguments: given });
    this.end({ ...item, arguments: given, status: "completed" });
  }

  private sendPart(type: string, fields: object): void {
    if (!this.open) return;
    this.send(type, {
      item_id: this.open.id,
      output_index: this.items.length,
      ...KINDS[this.open.kind].place,
      ...fields,
    });
  }

  private begin(item: OutputItem): void {
    const begun = { ...item, status: "in_progress" };
    this.send("response.output_item.added", { output_index: this.items.length, item: begun });
  }

  private end(item: OutputItem): void {
    this.send("response.output_item.done", { output_index: this.items.length, item });
    this.items.push(item);
  }
}
