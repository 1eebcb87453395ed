/** Remembers values up to a total size, and forgets first the one that has gone unused for longest. */
export class Cache<Value> {
  private readonly entries = new Map<string, { value: Value; size: number }>();
  private size = 0;

  constructor(private readonly mostSize: number) {}

  get(key: string): Value | undefined {
    const entry = this.entries.get(key);
    if (entry && this.entries.delete(key)) this.entries.set(key, entry);
    return entry?.value;
  }

  set(key: string, value: Value, size: number): Value {
    this.size += size - (this.entries.get(key)?.size ?? 0);
    this.entries.set(key, { value, size });
    for (const [oldest, entry] of this.entries) {
      if (this.size <= this.mostSize) break;
      this.entries.delete(oldest);
      this.size -= entry.size;
    }
    return value;
  }
}
