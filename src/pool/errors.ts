import { Cause, Data, Predicate } from "effect"
import { errorsOf, thrownBy } from "#effect"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import type { BadOption } from "../options/rules.js"

const PoolErrorId = Symbol.for("effect-connection-pool/ConnectionPoolError")

/** No connection became free within `waitTimeout`. `cause` is the last connect failure, if connects are failing. */
export class WaitTimeoutError extends Data.TaggedError("WaitTimeoutError")<{
  readonly pool: string
  /** The caller's lane, if it has one. */
  readonly lane?: string
  readonly message: string
  readonly diagnosis: Diagnosis
  readonly cause?: unknown
}> {}

/** Borrowers and waiters already number `maxSize + maxWait`, or the pool is overloaded and a wait would be in vain. */
export class WaitQueueFullError extends Data.TaggedError("WaitQueueFullError")<{
  readonly pool: string
  readonly lane?: string
  readonly message: string
}> {}

/** The first connect failed at start-up, or connects fail for a reason that waiting will not cure. */
export class ConnectError extends Data.TaggedError("ConnectError")<{
  readonly pool: string
  readonly message: string
  readonly cause: unknown
}> {}

/** Every connection that the caller could have is held by a fiber that is waiting for another. */
export class DeadlockError extends Data.TaggedError("DeadlockError")<{
  readonly pool: string
  readonly lane?: string
  readonly message: string
  /** The line that holds a connection. */
  readonly heldAt: string
  /** The line that asked for another. */
  readonly askedAt: string
}> {}

/** The pool's scope has closed. */
export class PoolClosedError extends Data.TaggedError("PoolClosedError")<{
  readonly pool: string
  readonly message: string
}> {}

/** Every way in which a borrow can fail. */
export type ConnectionPoolError = WaitTimeoutError | WaitQueueFullError | ConnectError | DeadlockError | PoolClosedError

/** Effect 4 has `console.log` print an error as a plain object, with no stack and its message among the fields. */
export const printAsError = <E extends Error>(errorOrPrototype: E): E =>
  Object.defineProperty(errorOrPrototype, Symbol.for("nodejs.util.inspect.custom"), { value: undefined })

for (const type of [WaitTimeoutError, WaitQueueFullError, ConnectError, DeadlockError, PoolClosedError]) {
  Object.defineProperty(type.prototype, PoolErrorId, { value: true })
  printAsError(type.prototype)
}

/**
 * Tests a symbol rather than the class, so it holds when a program loads two copies of the library.
 * @example yield* Effect.catchIf(pool.use(Effect.succeed), isConnectionPoolError, () => Effect.succeed("busy"))
 */
export const isConnectionPoolError = (error: unknown): error is ConnectionPoolError =>
  Predicate.hasProperty(error, PoolErrorId)

const MOST_WRAPPERS = 100

/**
 * Searches the errors that SQL clients and query builders wrap round one another, in whichever field or `Cause`. It does not
 * look inside those that pass the test.
 */
export const findAllInside = (error: unknown, test: (inner: unknown) => boolean): Array<unknown> => {
  const found = new Set([error])
  const matches: Array<unknown> = []
  for (const wrapper of found) {
    if (test(wrapper) && matches.push(wrapper)) continue
    if (!Predicate.isObject(wrapper) || found.size > MOST_WRAPPERS) continue
    const fields = Object.values(Object.getOwnPropertyDescriptors(wrapper)).flatMap(({ value }): unknown => value)
    for (const inner of fields) if (inner instanceof Error || Cause.isCause(inner)) found.add(inner)
    if ("cause" in wrapper) found.add(wrapper.cause)
    for (const inner of Cause.isCause(wrapper) ? errorsOf(wrapper) : thrownBy(wrapper)) found.add(inner)
  }
  return matches
}

export const findInside = (error: unknown, test: (inner: unknown) => boolean): unknown => findAllInside(error, test)[0]

const poolErrors = new WeakMap<object, ConnectionPoolError>()

/** Promise code expects the driver's own error. `findConnectionPoolError` still finds the pool's from it. */
export const inPlaceOf = <E>(error: ConnectionPoolError, drivers: E): E => {
  if (drivers instanceof Object) poolErrors.set(drivers, error)
  return drivers
}

/**
 * Finds a pool error inside any wrapper, such as a query builder's.
 * @example const isBusy = (error: unknown) => findConnectionPoolError(error) !== undefined
 */
export const findConnectionPoolError = (error: unknown): ConnectionPoolError | undefined => {
  const found = findInside(error, (inner) => isConnectionPoolError(inner) || poolErrors.has(inner as object))
  return poolErrors.get(found as object) ?? (found as ConnectionPoolError | undefined)
}

/** An option has a value that the pool cannot use. */
export class PoolConfigError extends Data.TaggedError("PoolConfigError")<{
  readonly option: string
  readonly message: string
}> {}
printAsError(PoolConfigError.prototype)

export const configError = ({ option, message }: BadOption): PoolConfigError => new PoolConfigError({ option, message })
