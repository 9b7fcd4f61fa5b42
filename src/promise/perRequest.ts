// On Cloudflare Workers a socket or timer serves only the request that made it, and ends with it. So there, one Promise
// pool has a separate pool behind it for each request. All requests to a Durable Object count as one.
import { AsyncLocalStorage } from "node:async_hooks"
import { clearTimeout, setTimeout } from "node:timers"

/** Nothing says when a request has ended. One that is forgotten too early gets a second pool. */
const MOST_REMEMBERED = 64

const succeeds = (f: () => void): boolean => {
  try {
    return (f(), true)
  } catch {
    return false
  }
}

/** A module's top level may set no timer. */
const isInRequest = (): boolean => succeeds(() => clearTimeout(setTimeout(() => {})))

/** Gives a test of whether this request is the one that is running. workerd lets no other use its snapshot. */
const markRequest = (): (() => boolean) => {
  const inRequest = AsyncLocalStorage.snapshot()
  return () => succeeds(() => inRequest(() => {}))
}

/** Gives a function that finds the running request's value. `make` is called now, and then for each new request. */
export const perRequest = <A>(make: (latest?: A) => A): (() => A) => {
  let latest = make()
  const recent = isInRequest() ? [{ value: latest, isRunning: markRequest() }] : []
  return () => {
    const index = recent.findIndex(({ isRunning }) => isRunning())
    if (index < 0 && !isInRequest()) return latest
    recent.unshift(index < 0 ? { value: make(latest), isRunning: markRequest() } : recent.splice(index, 1)[0]!)
    recent.splice(MOST_REMEMBERED)
    return (latest = recent[0]!.value)
  }
}

/** A proxy for whatever `current` gives at each use. Its methods, and the members named in `parts`, follow `current` too. */
export const forwardTo = <A extends object>(current: () => A, parts: ReadonlyArray<string | symbol>): A =>
  new Proxy({} as A, {
    get: (_, key): unknown => {
      const member = (): any => current()[key as keyof A]
      if (parts.includes(key)) return forwardTo(member, parts)
      const value: unknown = member()
      return typeof value === "function" ? (...args: Array<unknown>) => Reflect.apply(member(), current(), args) : value
    }
  })
