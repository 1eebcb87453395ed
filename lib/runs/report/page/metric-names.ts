// What a metric's name says about it. The page and the code that writes it both use this.

export const INTERVAL_BOUND = /_ci_(low|high)$/;
export const REWARD_PART = /^rewards\/([^/]+)\/mean$/;

/** The reward and the key of a metric that a user's reward has returned. */
export function ownMetricIn(name: string): { reward: string; key: string } | undefined {
  const [, reward, key] = /^rewards\/([^/]+)\/(?!(?:mean(?:_ci_\w+)?|std|failures|pass@\d+)$)(.+)$/s.exec(name) ?? [];
  return reward === undefined || key === undefined ? undefined : { reward, key };
}

/** The metrics that say how good a model is, in the order to show them. */
export function scoreNamesIn(names: readonly string[]): string[] {
  const parts = names.filter((name) => REWARD_PART.test(name));
  return [
    ...["teacher_kl", "reward", "loss"].filter((name) => names.includes(name)),
    ...(parts.length > 1 ? parts : []),
    ...names.filter(ownMetricIn),
    ...names.filter((name) => /^pass@\d+$/.test(name)),
  ];
}
