// The order of a policy's calls. Each may take its time to get ready, and still acts in the order in which it was made.
type Turn = <Ready, Result>(
  ready: Ready | Promise<Ready>,
  act: (ready: Ready) => Result | Promise<Result>,
) => Promise<Result>;

export class Turns {
  private all: Promise<unknown> = Promise.resolve();
  private lastUpdate: Promise<unknown> = Promise.resolve();

  /** Waits for every earlier call to have acted. */
  inOrder: Turn = (ready, act) => this.after(this.all, ready, act);

  /** For a change of the weights, which later samples have to wait for too. */
  update: Turn = (ready, act) => {
    const result = this.inOrder(ready, act);
    this.lastUpdate = result.then(ignore, ignore);
    return result;
  };

  /** Waits only for earlier updates, so that the engine can take it on between the passes of other work. */
  sample: Turn = (ready, act) => this.after(this.lastUpdate, ready, act);

  private after<Ready, Result>(
    earlier: Promise<unknown>,
    ready: Ready | Promise<Ready>,
    act: (ready: Ready) => Result | Promise<Result>,
  ): Promise<Result> {
    const result = Promise.allSettled([earlier, ready]).then(async () => act(await ready));
    this.all = Promise.allSettled([this.all, result]).then(ignore);
    return result;
  }
}

function ignore(): void {}
