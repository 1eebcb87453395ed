// Rewards replies that keep within the row's `max_words`, and logs their length.
export default function wordLimit({ completion, row }) {
  if (row.max_words == null) return null;
  const words = completion.split(/\s+/).filter(Boolean).length;
  return { reward: words <= Number(row.max_words) ? 1 : 0, metrics: { words } };
}
