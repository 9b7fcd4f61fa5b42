import { Data, Deferred, Effect, type Scope } from "effect"
import { callback, type DurationInput } from "#effect"
import type { Lifecycle } from "./pool/PoolOptions.js"

/** The steps of a fake connection's life that a test can script. */
export type Step = "connect" | "ping" | "reset" | "query" | "close"

/** What a step does before it succeeds. Any Effect will do; `delay`, `fail`, `hang` and `crash` are the usual ones. */
export type Behaviour = Effect.Effect<unknown, TestDriverError>

export class TestDriverError extends Data.TaggedError("TestDriverError")<{
  readonly message: string
  readonly permanent: boolean
}> {}

export const succeed: Behaviour = Effect.void
/** @example yield* driver.always("query", TestDriver.delay("20 millis")) */
export const delay = (duration: DurationInput): Behaviour => Effect.sleep(duration)
/** @example yield* driver.next("ping", TestDriver.fail("gone")) */
export const fail = (message = "scripted failure"): Behaviour =>
  Effect.fail(new TestDriverError({ message, permanent: false }))
/**
 * As a connect: a failure that waiting will not cure.
 * @example yield* driver.always("connect", TestDriver.failForGood("wrong password"))
 */
export const failForGood = (message = "scripted permanent failure"): Behaviour =>
  Effect.fail(new TestDriverError({ message, permanent: true }))
/** Never ends, and keeps no timer that would hold the process open. */
export const hang: Behaviour = callback(() => {})
/** Dies with a defect. */
export const crash: Behaviour = Effect.die(new Error("scripted defect"))

export interface Connection {
  /** 1 for the first connection that was opened, and so on. */
  readonly id: number
  readonly isOpen: boolean
  /** Runs the `query` step. Fails once the connection is dead or closed. */
  readonly query: Effect.Effect<void, TestDriverError>
  /** The connection dies, and the pool is told. */
  readonly kill: Effect.Effect<void>
  /** The connection dies, and only a ping or a query will show it. */
  readonly killSilently: Effect.Effect<void>
}

export interface Counts {
  readonly attempts: number
  readonly opened: number
  readonly closed: number
  readonly open: number
  /** The most that were ever open at once. */
  readonly peak: number
  readonly pings: number
  readonly resets: number
  readonly queries: number
}

export interface TestDriver {
  /** Spread it into the pool's options. */
  readonly lifecycle: {
    readonly [K in keyof Lifecycle<Connection>]-?: NonNullable<Lifecycle<Connection, TestDriverError>[K]>
  }
  /** Sets what a step does from now on. */
  readonly always: (step: Step, behaviour: Behaviour) => Effect.Effect<void>
  /** Scripts the next runs of a step, one behaviour each. After them, `always` applies again. */
  readonly next: (step: Step, ...behaviours: ReadonlyArray<Behaviour>) => Effect.Effect<void>
  readonly counts: Effect.Effect<Counts>
  /** Every connection ever opened, in order. */
  readonly connections: Effect.Effect<ReadonlyArray<Connection>>
}

/**
 * Fake connections. Every step succeeds at once unless `defaults` or a later script says otherwise.
 * @example const fakes = yield* ConnectionPool.make((yield* TestDriver.make({ ping: TestDriver.hang })).lifecycle)
 */
export const make = (defaults: { readonly [K in Step]?: Behaviour } = {}): Effect.Effect<TestDriver> =>
  Effect.sync(() => {
    const usual = { ...defaults }
    const scripts: Record<Step, Array<Behaviour>> = { connect: [], ping: [], reset: [], query: [], close: [] }
    const runs: Record<Step, number> = { connect: 0, ping: 0, reset: 0, query: 0, close: 0 }
    const connections: Array<Connection> = []
    const deaths = new WeakMap<Connection, Deferred.Deferred<void>>()
    const dead = new WeakSet<Connection>()
    let peak = 0

    const run = (step: Step): Behaviour =>
      Effect.suspend(() => {
        runs[step]++
        return scripts[step].shift() ?? usual[step] ?? succeed
      })

    const runOn = (connection: Connection, step: Step): Effect.Effect<void, TestDriverError> =>
      Effect.flatMap(run(step), () => (dead.has(connection) ? fail(`connection ${connection.id} is dead`) : succeed))

    const open: Effect.Effect<Connection, never, Scope.Scope> = Effect.gen(function* () {
      const death = yield* Deferred.make<void>()
      const killSilently = Effect.sync((): void => void dead.add(connection))
      const connection = {
        id: connections.length + 1,
        isOpen: true,
        query: Effect.suspend((): Connection["query"] => runOn(connection, "query")),
        kill: Effect.asVoid(Effect.andThen(killSilently, Deferred.succeed(death, undefined))),
        killSilently
      }
      deaths.set(connection, death)
      peak = Math.max(peak, connections.push(connection) - runs.close)
      const close = Effect.suspend(() => ((connection.isOpen = false), dead.add(connection), run("close")))
      yield* Effect.addFinalizer(() => Effect.orDie(close))
      return connection
    })

    return {
      lifecycle: {
        acquire: Effect.andThen(run("connect"), Effect.uninterruptible(open)),
        ping: (connection) => runOn(connection, "ping"),
        reset: (connection) => runOn(connection, "reset"),
        awaitDeath: (connection) => Deferred.await(deaths.get(connection)!),
        isPermanent: (error) => error.permanent
      },
      always: (step, behaviour) => Effect.sync(() => void (usual[step] = behaviour)),
      next: (step, ...behaviours) => Effect.sync(() => void scripts[step].push(...behaviours)),
      counts: Effect.sync(() => ({
        attempts: runs.connect,
        opened: connections.length,
        closed: runs.close,
        open: connections.length - runs.close,
        peak,
        pings: runs.ping,
        resets: runs.reset,
        queries: runs.query
      })),
      connections: Effect.sync(() => [...connections])
    }
  })
