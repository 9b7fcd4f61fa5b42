import { EventEmitter } from "node:events"
import { Effect } from "effect"
import { awaiting, nextTurn, within } from "../pool/fibers.js"
import type { Session } from "../session/Session.js"
import { setUpSession } from "../session/connect/setUp.js"
import { idle } from "../session/upkeep.js"

export type Hook = (client: any) => unknown

/** For a listener that only passes its event on, the emitter that it passes it to. */
const forwardsTo = new WeakMap<object, EventEmitter>()

/** The pool calls an event's listeners itself, rather than through `emit`, so that it can await their promises. */
export const listenersOf = (pool: EventEmitter, event: string): Array<Hook> =>
  pool.rawListeners(event).flatMap((listener) => {
    const wrapper = forwardsTo.get(listener)
    return wrapper ? listenersOf(wrapper, event) : [listener.bind(pool) as Hook]
  })

/** When mysql2's promise wrapper gets its first listener, it adds one to the pool that passes the event on. */
export const includeListenersOf = (wrapper: EventEmitter, pool: EventEmitter, event: string): EventEmitter =>
  wrapper.on("newListener", (name) => {
    if (name === event && wrapper.listenerCount(event) === 0) forwardsTo.set(pool.rawListeners(event).at(-1)!, wrapper)
  })

/** An arrow function may return its mysql2 query, whose `then` throws. */
const awaitable = (returned: unknown): unknown => (returned instanceof EventEmitter ? undefined : returned)

/** What the hooks leave in the session is there for every loan. */
export const runConnectHooks = (
  session: Session,
  hooks: ReadonlyArray<Hook>,
  timeout: number
): Effect.Effect<void, unknown> => {
  const runAll = (client: unknown): Effect.Effect<void, unknown> =>
    Effect.gen(function* () {
      for (const hook of hooks) yield* awaiting(async () => awaitable(hook(client)))
      // A listener may chain statements without returning its promise.
      do
        yield* Effect.andThen(
          awaiting(() => idle(session)),
          nextTurn
        )
      while (session.busy && !session.failure)
      if (session.failure) yield* Effect.fail(session.failure.cause)
    })
  const recorded = setUpSession(session, ({ client }) => runAll(client))
  return Effect.flatten(within(timeout, "A connect listener or onConnect", recorded))
}
