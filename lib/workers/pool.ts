import { availableParallelism } from "node:os";
import { messageOf } from "../shared/errors.js";
import type { Outcome, Started } from "./protocol.js";
import { LONGEST_TIMER_MS, overran, WorkerProcess } from "./worker-process.js";

export interface PoolOptions {
  /** A compiled module whose `start(settings)` export returns a `Service`. */
  module: string;
  settings: unknown;
  /** For one call, from when a worker takes it. */
  timeoutSeconds: number;
  /** The most processes. One starts at once, and others when calls have to wait. */
  workers?: number | undefined;
  /** For a worker to load the module. */
  startSeconds?: number;
  memoryLimitMiB?: number;
  /** Serves the module's `askParent`. */
  answer?(question: unknown): Promise<unknown>;
}

const DEFAULT_MAX_WORKERS = 8;
const DEFAULT_CONCURRENCY = 16;
const DEFAULT_MEMORY_LIMIT_MIB = 2048;
const MIN_START_SECONDS = 10;
/** Quick calls are through the queue sooner than another process could start. */
const GROW_AFTER_MS = 50;
const CLOSED = "was stopped, because its pool closed";

interface Call<Input, Output> {
  id: number;
  input: Input;
  settle(outcome: Outcome<Output>): void;
  /** It has let go of its worker's event loop, so another call may start there. */
  waiting: boolean;
  /** It has shared its worker, so the loss of that worker may be another call's doing. */
  shared: boolean;
  /** It is on its second try, and gets a worker to itself. */
  alone: boolean;
}

interface Worker<Input, Output, About> {
  process: WorkerProcess<Input, Output, About>;
  calls: Set<Call<Input, Output>>;
  /** A retiring worker holds an abandoned call, and ends when its other calls have. */
  state: "starting" | "ready" | "retiring";
}

/**
 * Runs one module's calls in child processes, each call under a deadline. Whatever a call does to its
 * worker, only that call fails: calls that were lost together are tried again one by one.
 */
export class DeadlinePool<Input, Output, About> {
  readonly #options: PoolOptions;
  readonly #timeoutSeconds: number;
  readonly #workers = new Set<Worker<Input, Output, About>>();
  readonly #queue: Call<Input, Output>[] = [];
  #maxWorkers: number;
  #concurrency = DEFAULT_CONCURRENCY;
  #running = 0;
  #nextId = 0;
  #growth: NodeJS.Timeout | undefined;
  #closed = false;

  constructor(options: PoolOptions) {
    this.#options = options;
    this.#timeoutSeconds = Math.min(options.timeoutSeconds, Math.floor(LONGEST_TIMER_MS / 1000));
    this.#maxWorkers = options.workers ?? Math.min(availableParallelism(), DEFAULT_MAX_WORKERS);
  }

  /** Starts the first worker, and gives what the module says about itself or why it cannot load. */
  async open(): Promise<Outcome<About>> {
    const started = await this.#addWorker();
    return started.ok ? { ok: true, value: started.value.about } : started;
  }

  /** Never rejects: a failure is an outcome. */
  run(input: Input): Promise<Outcome<Output>> {
    if (this.#closed) return Promise.resolve({ ok: false, reason: CLOSED });
    return new Promise((settle) => {
      this.#queue.push({ id: this.#nextId++, input, settle, waiting: false, shared: false, alone: false });
      this.#dispatch();
    });
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#growth);
    this.#failQueued(CLOSED);
    const processes = [...this.#workers].map((worker) => worker.process);
    for (const each of processes) each.kill(CLOSED);
    await Promise.all(processes.map((each) => each.ended));
  }

  #dispatch(): void {
    for (let call = this.#queue[0]; call && this.#running < this.#concurrency; call = this.#queue[0]) {
      const worker = this.#workerFor(call);
      if (!worker) {
        if (this.#serving().length === 0) void this.#addWorker();
        else this.#growth ??= setTimeout(() => this.#grow(), GROW_AFTER_MS);
        return;
      }
      this.#queue.shift();
      void this.#runOn(worker, call);
    }
    clearTimeout(this.#growth);
    this.#growth = undefined;
  }

  #serving(): Worker<Input, Output, About>[] {
    return [...this.#workers].filter((worker) => worker.process.alive && worker.state !== "retiring");
  }

  #workerFor(call: Call<Input, Output>): Worker<Input, Output, About> | undefined {
    const hasRoom = ({ state, calls }: Worker<Input, Output, About>) =>
      state === "ready" && [...calls].every((other) => other.waiting && !other.alone && !call.alone);
    return this.#serving()
      .filter(hasRoom)
      .sort((a, b) => a.calls.size - b.calls.size)[0];
  }

  #grow(): void {
    this.#growth = undefined;
    const serving = this.#serving();
    if (serving.length < this.#maxWorkers && serving.every(({ state }) => state === "ready")) void this.#addWorker();
  }

  async #runOn(worker: Worker<Input, Output, About>, call: Call<Input, Output>): Promise<void> {
    worker.calls.add(call);
    if (worker.calls.size > 1) for (const each of worker.calls) each.shared = true;
    this.#running++;
    const reply = await worker.process.call({ id: call.id, input: call.input, timeoutSeconds: this.#timeoutSeconds });
    this.#running--;
    worker.calls.delete(call);

    if (reply === "overdue") {
      worker.state = "retiring";
      call.settle({ ok: false, reason: overran(this.#timeoutSeconds) });
    } else if (!("lost" in reply)) {
      call.settle(reply);
    } else if (call.shared && !this.#closed) {
      this.#queue.unshift({ ...call, waiting: false, shared: false, alone: true });
    } else {
      call.settle({ ok: false, reason: reply.lost });
    }
    if (worker.state === "retiring" && worker.calls.size === 0) worker.process.kill("was retired");
    this.#dispatch();
  }

  async #addWorker(): Promise<Outcome<Started<About>>> {
    const started = await this.#startWorker().catch((error) => ({ ok: false as const, reason: messageOf(error) }));
    const serving = this.#serving().length;
    if (started.ok) this.#concurrency = started.value.concurrency ?? Math.max(DEFAULT_CONCURRENCY, this.#maxWorkers);
    // A module may load only so many times at once, say because it takes a port.
    else if (serving > 0) this.#maxWorkers = serving;
    else this.#failQueued(`could not be loaded again: it ${started.reason}`);
    this.#dispatch();
    return started;
  }

  async #startWorker(): Promise<Outcome<Started<About>>> {
    const { module, settings, memoryLimitMiB = DEFAULT_MEMORY_LIMIT_MIB } = this.#options;
    const startSeconds = this.#options.startSeconds ?? Math.max(this.#timeoutSeconds, MIN_START_SECONDS);
    const process = new WorkerProcess<Input, Output, About>({ module, settings, memoryLimitMiB }, startSeconds);
    const worker: Worker<Input, Output, About> = { process, calls: new Set(), state: "starting" };
    this.#workers.add(worker);
    void process.ended.then(() => {
      this.#workers.delete(worker);
      this.#dispatch();
    });
    process.onQuestion = this.#options.answer;
    process.onWaiting = (id) => {
      for (const call of worker.calls) if (call.id === id) call.waiting = true;
      this.#dispatch();
    };

    const reply = await process.started;
    if ("lost" in reply) {
      return process.interrupted && !this.#closed ? this.#startWorker() : { ok: false, reason: reply.lost };
    }
    if (reply.ok) worker.state = "ready";
    else process.kill(reply.reason);
    return reply;
  }

  #failQueued(reason: string): void {
    for (const call of this.#queue.splice(0)) call.settle({ ok: false, reason });
  }
}
