import { Effect, Exit } from "effect"
import { within } from "../runtime/fibers.js"
import type { Ask, Link } from "./Wire.js"

const PROBE_TIMEOUT = 2_000
/** Whether it hands sessions out newest first or in rotation, a transaction pooler shows itself in these turns. */
const TURNS = [0, 0, 1, 1, 0, 1, 0, 1] as const

/**
 * Finds out whether a proxy gives each client a server session of its own, by watching which sessions two clients
 * reach. `undefined` when the second client is not served, as by a proxy whose sessions are all taken.
 */
export const probeLink = (
  markSql: string,
  first: Ask,
  withSecond: (f: (second: Ask) => Effect.Effect<void, unknown>) => Effect.Effect<void, unknown>
): Effect.Effect<Link | undefined> =>
  Effect.gen(function* () {
    const marks = [new Set<unknown>(), new Set<unknown>()] as const
    const look = (client: 0 | 1, ask: Ask): Effect.Effect<unknown, unknown> =>
      Effect.map(ask(markSql), ([mark]) => marks[client].add(mark))
    const watch = withSecond((second) =>
      Effect.forEach(TURNS, (client) => look(client, client === 0 ? first : second), { discard: true })
    )
    const watched = yield* within(PROBE_TIMEOUT, "The probe", watch)
    const [ours, theirs] = marks
    if (ours.size > 1 || theirs.size > 1 || [...ours].some((mark) => theirs.has(mark))) return "shared"
    return Exit.isSuccess(watched) ? "proxied" : undefined
  })
