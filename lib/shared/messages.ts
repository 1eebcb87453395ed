/** One turn of a chat. Keys beyond these two reach the chat template as they are. */
export interface ChatMessage {
  role: string;
  content?: unknown;
  [key: string]: unknown;
}

/** A string is used as it is; messages go through the model's chat template. */
export type Prompt = string | ChatMessage[];
