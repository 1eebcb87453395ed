// Asks a service of yours for the score. It gets { prompt, completion } and answers { "score": number }.
const url = process.env.JUDGE_URL;
if (!url) throw new Error("set JUDGE_URL to the judge's address");

export const concurrency = 32;

export default async function judge({ prompt, completion }) {
  const response = await fetch(url, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ prompt, completion }),
  });
  if (!response.ok) throw new Error(`the judge answered with status ${response.status}`);
  return (await response.json()).score;
}
