import { availableParallelism } from "node:os";
import { messageOf } from "../errors.js";
import { at } from "../values.js";
import type { Outcome, Started } from "./protocol.js";
import { deadlineReason, MAX_TIMER_MS, WorkerProcess } from "./worker-process.js";

export interface PoolOptions {
  /** A compiled module whose `start(settings)` export returns a `Service`. */
  module: string;
  settings: unknown;
  /** For one call, from when a worker takes it. */
  timeoutSeconds: number;
  /** The maximum number of processes. One starts at once, and others when calls have to wait. */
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
/** Quick calls drain the queue faster than another process could start. */
const GROW_AFTER_MS = 50;
const CLOSED = "was stopped, because its pool closed";

interface Call<Input, Output> {
  id: number;
  input: Input;
  settle(outcome: Outcome<Output>): void;
  /** It has yielded its worker's event loop, so another call may start there. */
  waiting: boolean;
  /** It has shared its worker, so another call may be the reason if that worker dies. */
  shared: boolean;
  /** It is on its second try, and gets a worker to itself. */
  alone: boolean;
  pin: PinState<Input, Output> | undefined;
}

interface PinState<Input, Output> {
  /** Chosen at the first call. */
  worker?: Worker<Input, Output, unknown>;
}

/** Runs calls in one fixed worker, so that they can share its state. They are never retried. */
export interface Pin<Input, Output> {
  run(input: Input): Promise<Outcome<Output>>;
  /** Why its worker is gone, if it is. Every call then fails. */
  readonly lost: string | undefined;
  release(): void;
}

interface Worker<Input, Output, About> {
  process: WorkerProcess<Input, Output, About>;
  calls: Set<Call<Input, Output>>;
  pins: Set<PinState<Input, Output>>;
  /** A retiring worker has a call that timed out. It is killed once its other calls and its pins are done. */
  state: "starting" | "ready" | "retiring";
}

function hasRoom<Input, Output>({ calls }: Worker<Input, Output, unknown>, call: Call<Input, Output>): boolean {
  return [...calls].every((other) => other.waiting && !other.alone && !call.alone);
}

/**
 * Runs one module's calls in child processes, each under a deadline. A call that hangs or crashes its worker fails
 * alone: other calls that were lost with it are retried one at a time.
 */
export class DeadlinePool<Input, Output, About> {
  readonly #options: PoolOptions;
  readonly #timeoutSeconds: number;
  readonly #workers = new Set<Worker<Input, Output, About>>();
  readonly #queue: Call<Input, Output>[] = [];
  #maxWorkers: number;
  #concurrency = DEFAULT_CONCURRENCY;
  #chosenConcurrency: number | undefined;
  #running = 0;
  #nextId = 0;
  #growth: NodeJS.Timeout | undefined;
  #closed = false;
  /** Why the module would not load, if the last attempt left no worker. */
  loadFailure: string | undefined;

  constructor(options: PoolOptions) {
    this.#options = options;
    this.#timeoutSeconds = Math.min(options.timeoutSeconds, Math.floor(MAX_TIMER_MS / 1000));
    this.#maxWorkers = options.workers ?? Math.min(availableParallelism(), DEFAULT_MAX_WORKERS);
  }

  /** The most calls in progress at once. Until it is set, the module decides. */
  get concurrency(): number {
    return this.#chosenConcurrency ?? this.#concurrency;
  }

  set concurrency(calls: number) {
    this.#chosenConcurrency = calls;
    this.#dispatch();
  }

  /** Starts the first worker, and gives what the module says about itself or why it cannot load. */
  async open(): Promise<Outcome<About>> {
    const started = await this.#addWorker();
    return started.ok ? { ok: true, value: started.value.about } : started;
  }

  /** Never rejects: a failure is an outcome. */
  run(input: Input): Promise<Outcome<Output>> {
    return this.#enqueue(input, undefined);
  }

  pin(): Pin<Input, Output> {
    const pin: PinState<Input, Output> = {};
    return {
      run: (input) => this.#enqueue(input, pin),
      get lost() {
        return pin.worker?.process.endReason;
      },
      release: () => {
        if (pin.worker?.pins.delete(pin)) this.#afterUse(pin.worker);
      },
    };
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#growth);
    this.#failQueued(CLOSED);
    const processes = [...this.#workers].map((worker) => worker.process);
    for (const each of processes) each.kill(CLOSED);
    await Promise.all(processes.map((each) => each.ended));
  }

  #enqueue(input: Input, pin: PinState<Input, Output> | undefined): Promise<Outcome<Output>> {
    if (this.#closed) return Promise.resolve({ ok: false, reason: CLOSED });
    return new Promise((settle) => {
      this.#queue.push({ id: this.#nextId++, input, settle, waiting: false, shared: false, alone: false, pin });
      this.#dispatch();
    });
  }

  /** Calls start in order, except that a pinned call whose worker is busy does not block the others. */
  #dispatch(): void {
    let needsWorker = false;
    for (let index = 0; index < this.#queue.length && this.#running < this.concurrency; ) {
      const call = at(this.#queue, index);
      const own = call.pin?.worker;
      const lost = own?.process.endReason;
      if (lost !== undefined) {
        this.#queue.splice(index, 1);
        call.settle({ ok: false, reason: `lost its worker, in which a call ${lost}` });
        continue;
      }
      const worker: Worker<Input, Output, unknown> | undefined =
        own ?? (needsWorker ? undefined : this.#workerFor(call));
      if (worker && hasRoom(worker, call)) {
        this.#queue.splice(index, 1);
        void this.#runOn(worker, call);
        continue;
      }
      needsWorker ||= !own;
      if (needsWorker && [...this.#workers].every(({ pins }) => pins.size === 0)) break;
      index++;
    }
    if (!needsWorker) {
      clearTimeout(this.#growth);
      this.#growth = undefined;
    } else if (this.#serving().length === 0) void this.#addWorker();
    else this.#growth ??= setTimeout(() => this.#grow(), GROW_AFTER_MS);
  }

  #serving(): Worker<Input, Output, About>[] {
    return [...this.#workers].filter((worker) => worker.process.alive && worker.state !== "retiring");
  }

  /** A call that waits now may compute later, so workers are shared only once the pool is at its maximum size. */
  #workerFor(call: Call<Input, Output>): Worker<Input, Output, About> | undefined {
    const ready = this.#serving().filter(({ state }) => state === "ready");
    const load = ({ calls, pins }: Worker<Input, Output, About>) => (call.pin ? pins : calls).size;
    const [least] = ready.filter((worker) => hasRoom(worker, call)).sort((a, b) => load(a) - load(b));
    return least && (load(least) === 0 || ready.length >= this.#maxWorkers) ? least : undefined;
  }

  /** At most doubles the workers. */
  #grow(): void {
    this.#growth = undefined;
    const serving = this.#serving();
    if (serving.some(({ state }) => state !== "ready")) return;
    const more = Math.min(serving.length, this.#queue.length, this.#maxWorkers - serving.length);
    for (let added = 0; added < more; added++) void this.#addWorker();
  }

  async #runOn(worker: Worker<Input, Output, unknown>, call: Call<Input, Output>): Promise<void> {
    if (call.pin && !call.pin.worker) {
      call.pin.worker = worker;
      worker.pins.add(call.pin);
    }
    worker.calls.add(call);
    if (worker.calls.size > 1) for (const each of worker.calls) each.shared = true;
    this.#running++;
    const reply = await worker.process.call({ id: call.id, input: call.input, timeoutSeconds: this.#timeoutSeconds });
    this.#running--;
    worker.calls.delete(call);

    if (reply === "overdue") {
      worker.state = "retiring";
      call.settle({ ok: false, reason: deadlineReason(this.#timeoutSeconds) });
    } else if (!("lost" in reply)) {
      call.settle(reply);
    } else if (call.shared && !call.pin && !this.#closed) {
      this.#queue.unshift({ ...call, waiting: false, shared: false, alone: true });
    } else {
      call.settle({ ok: false, reason: reply.lost });
    }
    this.#afterUse(worker);
  }

  #afterUse({ state, calls, pins, process }: Worker<Input, Output, unknown>): void {
    if (state === "retiring" && calls.size + pins.size === 0) process.kill("was retired");
    this.#dispatch();
  }

  async #addWorker(): Promise<Outcome<Started<About>>> {
    const started = await this.#startWorker().catch((error) => ({ ok: false as const, reason: messageOf(error) }));
    const serving = this.#serving().length;
    this.loadFailure = started.ok || serving > 0 ? undefined : started.reason;
    if (started.ok) this.#concurrency = started.value.concurrency ?? Math.max(DEFAULT_CONCURRENCY, this.#maxWorkers);
    // A module may support only a few instances at once, for example because it binds a port.
    else if (serving > 0) this.#maxWorkers = serving;
    else this.#failQueued(`could not be loaded again: it ${started.reason}`);
    this.#dispatch();
    return started;
  }

  async #startWorker(): Promise<Outcome<Started<About>>> {
    const { module, settings, memoryLimitMiB = DEFAULT_MEMORY_LIMIT_MIB } = this.#options;
    const startSeconds = this.#options.startSeconds ?? Math.max(this.#timeoutSeconds, MIN_START_SECONDS);
    const process = new WorkerProcess<Input, Output, About>({ module, settings, memoryLimitMiB }, startSeconds);
    const worker: Worker<Input, Output, About> = { process, calls: new Set(), pins: new Set(), state: "starting" };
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
