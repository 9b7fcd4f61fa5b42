import type { Effect, Scope } from "effect"
import type { DurationInput } from "#effect"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import type { History } from "../diagnostics/History.js"
import type { ConnectionPoolError, PoolConfigError } from "./errors.js"
import type { Stats } from "../diagnostics/Stats.js"

/** Pools that a service can do without, so that readiness ignores them: those of replicas. */
export const optionalPools = new WeakSet<Observable>()

/** The key of a pool's method that says whether it can reach its server. */
export const checkReady = Symbol("checkReady")

/** The part of a pool that monitoring needs. */
export interface Observable {
  readonly stats: Effect.Effect<Stats>
  /** Says why callers are waiting, who holds the connections, and what to change. */
  readonly diagnose: Effect.Effect<Diagnosis>
  /** Its last three hours, and its last 50 incidents. */
  readonly history: Effect.Effect<History>
}

/** A bounded set of connections of type `A`, lent in order of arrival within each lane. */
export interface ConnectionPool<A> extends Observable {
  /**
   * Borrows a connection for the length of `f`.
   * @example const { rows } = yield* pool.use((connection) => connection.query("SELECT now()"))
   */
  readonly use: <B, E, R>(
    f: (connection: A) => Effect.Effect<B, E, R>,
    options?: { readonly waitTimeout?: DurationInput | undefined; readonly leakTimeout?: DurationInput | undefined }
  ) => Effect.Effect<B, E | ConnectionPoolError, R>
  /** Borrows a connection until the current `Scope` closes. */
  readonly get: Effect.Effect<A, ConnectionPoolError, Scope.Scope>
  /**
   * Closes this connection when it is released, and replaces it.
   * @example yield* pool.use((connection) => pool.invalidate(connection))
   */
  readonly invalidate: (connection: A) => Effect.Effect<void>
  /** The same for every connection: idle, borrowed or still connecting. */
  readonly invalidateAll: Effect.Effect<void>
  /**
   * Changes the size while running. A surplus closes as it is released.
   * @example yield* pool.resize({ maxSize: 20 })
   */
  readonly resize: (sizes: {
    readonly maxSize?: number | undefined
    readonly minSize?: number | undefined
  }) => Effect.Effect<void, PoolConfigError>
  /** Holds new borrowers in the queue and opens no connection, as during a planned switch-over. */
  readonly suspend: Effect.Effect<void>
  readonly resume: Effect.Effect<void>
}
