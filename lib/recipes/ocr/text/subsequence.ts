function countOnes(word: number): number {
  const pairs = word - ((word >>> 1) & 0x55555555);
  const nibbles = (pairs & 0x33333333) + ((pairs >>> 2) & 0x33333333);
  return Math.imul((nibbles + (nibbles >>> 4)) & 0x0f0f0f0f, 0x01010101) >>> 24;
}

/** Longest common subsequences of one pattern and many texts, 32 characters at a time (Hyyrö's method). */
export class SubsequenceMatcher {
  /** For each character, a bit for each place where the pattern has it. */
  private readonly places = new Map<number, Int32Array>();
  /** A zero bit for each character of the subsequence so far. */
  private readonly state: Int32Array;

  constructor(pattern: Int32Array) {
    this.state = new Int32Array(Math.ceil(pattern.length / 32));
    pattern.forEach((character, place) => {
      const bits = this.places.get(character) ?? new Int32Array(this.state.length);
      bits[place >>> 5] = (bits[place >>> 5] ?? 0) | (1 << place);
      this.places.set(character, bits);
    });
  }

  commonLength(text: Int32Array, start = 0, end = text.length): number {
    const { state, places } = this;
    state.fill(-1);
    for (let index = start; index < end; index++) {
      const bits = places.get(text[index] ?? 0);
      if (!bits) continue;
      let carry = 0;
      for (let word = 0; word < state.length; word++) {
        const before = state[word] ?? 0;
        const matched = before & (bits[word] ?? 0);
        const added = (before + matched + carry) | 0;
        carry = (matched | (before & ~added)) >>> 31;
        state[word] = added | (before & ~matched);
      }
    }
    let length = 0;
    for (const word of state) length += countOnes(~word);
    return length;
  }
}
