import type { EventEmitter } from "node:events"
import { promisify } from "node:util"
import { Effect } from "effect"
import type pg from "pg"
import { setUpSession } from "../session/setUp.js"
import { awaiting, within } from "../pool/fibers.js"
import type { PoolConfig } from "./poolConfig.js"
import type { PgSession } from "./start.js"

type Hook = (client: pg.Client) => unknown

/** All that `pg.Pool` runs on a new client, in its order. Listeners are called directly, to await their promises. */
export const connectHooks = (pool: EventEmitter, { onConnect, verify }: PoolConfig): Array<Hook> => [
  ...(onConnect ? [onConnect] : []),
  ...pool.rawListeners("connect").map((listener) => listener.bind(pool) as Hook),
  ...(verify ? [promisify(verify)] : [])
]

/** What the hooks leave in the session is there for every loan. If one fails, the connection is not lent again. */
export const runConnectHooks = (
  session: PgSession,
  hooks: ReadonlyArray<Hook>,
  timeout: number
): Effect.Effect<void, unknown> => {
  const runAll = async (client: pg.Client): Promise<void> => {
    for (const hook of hooks) await hook(client)
    // A listener may chain statements without returning its promise.
    do await new Promise((resolve) => session.whenIdle(() => setImmediate(resolve)))
    while (session.busy && !session.failure)
  }
  const recorded = setUpSession(session, ({ client }) => awaiting(() => runAll(client)))
  return Effect.onError(Effect.flatten(within(timeout, "The connect listener", recorded)), () =>
    Effect.sync(() => session.spoil())
  )
}
