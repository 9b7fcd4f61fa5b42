import { Effect, Exit, FiberSet } from "effect"

/** One unit of work, built afresh each time as a program would. It calls `served` when its wait is over. */
export type Operation = (served: () => void) => Effect.Effect<unknown, unknown>

/** The same for Promise code, whose callers are no fibers. */
export interface PromiseOperation {
  readonly call: () => Promise<unknown>
}

export interface Round {
  readonly perSecond: number
  readonly p50: number
  readonly p99: number
}

export const quantile = (values: ReadonlyArray<number>, q: number): number =>
  values.toSorted((a, b) => a - b)[Math.min(values.length - 1, Math.floor(values.length * q))] ?? NaN

const SAMPLE_EVERY = 7
const unsampled = (): void => {}

/** Has `callers` repeat the operation for `millis`, and counts what finishes after the first fifth. */
export const closedLoop = (
  operation: Operation | PromiseOperation,
  callers: number,
  millis: number
): Effect.Effect<Round, unknown> =>
  Effect.gen(function* () {
    const waits: Array<number> = []
    const begin = performance.now()
    let [started, finished, running] = [0, 0, true]
    let first: { at: number; finished: number } | undefined
    let perSecond = 0

    // The clock is read here, because a caller that never waits would keep a timer from firing.
    const begun = (): (() => void) => {
      if (started++ % SAMPLE_EVERY !== 0) return unsampled
      const at = performance.now()
      if (!first && at - begin > millis / 5) first = { at, finished }
      else if (first && at - begin > millis) {
        running = false
        perSecond = ((finished - first.finished) * 1_000) / (at - first.at)
      }
      return first ? () => void waits.push(performance.now() - at) : unsampled
    }
    const caller =
      typeof operation === "function"
        ? Effect.whileLoop({ while: () => running, body: () => operation(begun()), step: () => finished++ })
        : Effect.promise(async () => {
            for (; running; finished++) {
              const served = begun()
              await operation.call()
              served()
            }
          })
    yield* Effect.all(Array<typeof caller>(callers).fill(caller), { concurrency: "unbounded", discard: true })
    return { perSecond, p50: quantile(waits, 0.5), p99: quantile(waits, 0.99) }
  })

export interface Outcome {
  readonly isServed: boolean
  readonly millis: number
  /** In milliseconds from the start. */
  readonly endedAt: number
}

/** Starts `rate` requests a second, whether or not the earlier ones have ended. Gives those that end within `millis`. */
export const openLoop = (
  request: () => Effect.Effect<unknown, unknown>,
  rate: number,
  millis: number
): Effect.Effect<Array<Outcome>> =>
  Effect.gen(function* () {
    const start = yield* FiberSet.makeRuntime()
    const begin = performance.now()
    const outcomes: Array<Outcome> = []
    const timed = (askedAt: number) =>
      Effect.map(Effect.exit(request()), (exit) => {
        const now = performance.now()
        outcomes.push({ isServed: Exit.isSuccess(exit), millis: now - askedAt, endedAt: now - begin })
      })
    for (let [offered, elapsed] = [0, 0]; elapsed < millis; elapsed = performance.now() - begin) {
      for (; offered < (rate * elapsed) / 1_000; offered++) start(timed(performance.now()))
      yield* Effect.sleep(1)
    }
    return outcomes.filter(({ endedAt }) => endedAt <= millis)
  }).pipe(Effect.scoped)

/** For pools that are overloaded on purpose. */
export const logger = { warn() {}, info() {}, debug() {} }
