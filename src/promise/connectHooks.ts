import { EventEmitter } from "node:events"
import { Effect } from "effect"
import { awaiting, nextTurn, within } from "../pool/fibers.js"
import type { Session } from "../session/Session.js"
import { setUpSession } from "../session/setUp.js"
import { idle } from "../session/upkeep.js"

export type Hook = (client: any) => unknown

/** They are called directly, so that their promises can be awaited. */
export const listenersOf = (pool: EventEmitter, event: string): Array<Hook> =>
  pool.rawListeners(event).map((listener) => listener.bind(pool) as Hook)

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
    })
  const recorded = setUpSession(session, ({ client }) => runAll(client))
  return Effect.flatten(within(timeout, "The connect listener", recorded))
}
