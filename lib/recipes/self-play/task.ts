import { z } from "zod";

const edges = z.array(z.object({ src: z.string(), rel: z.string(), dst: z.string() }));

/** As in generated_tasks.json. */
export const taskSchema = z.object({
  task_id: z.string(),
  task_type: z.string(),
  question: z.string(),
  answer: z.string(),
  supporting_edges: edges,
  metadata: z.object({
    difficulty: z.enum(["easy", "medium", "hard"]),
    /** Who wrote it: the graph's file, the generator, or a template. */
    source: z.enum(["base", "model", "fallback", "held_out", "warm_start"]),
    /** The first choice of edges to show beside the support. */
    canonical_graph: z.object({ nodes: z.array(z.string()), edges }).optional(),
  }),
});

export type Task = z.infer<typeof taskSchema>;
export type Difficulty = Task["metadata"]["difficulty"];
export type Source = Task["metadata"]["source"];
