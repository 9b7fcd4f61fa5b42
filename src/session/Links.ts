import { Effect, Exit, type Scope } from "effect"
import { within } from "../pool/fibers.js"
import type { Ask, Endpoint, Link } from "./Wire.js"

type Second = Effect.Effect<Ask, unknown, Scope.Scope>

const PROBE_TIMEOUT = 2_000
/** Whether it hands sessions out newest first or in rotation, a transaction pooler shows itself to clients that ask in this order. */
const ORDER = [0, 0, 1, 1, 0, 1, 0, 1] as const

/**
 * Finds out whether a proxy gives each client a server session of its own, by watching which sessions two clients
 * reach. `undefined` when the second client is not served, as by a proxy whose sessions are all taken.
 */
const probe = (markSql: string, first: Ask, dialSecond: Second): Effect.Effect<Link | undefined> =>
  Effect.gen(function* () {
    const marks = [new Set<unknown>(), new Set<unknown>()] as const
    const look = (client: 0 | 1, ask: Ask): Effect.Effect<unknown, unknown> =>
      Effect.map(ask(markSql), ([mark]) => marks[client].add(mark))
    const watch = Effect.flatMap(dialSecond, (second) =>
      Effect.forEach(ORDER, (client) => look(client, client === 0 ? first : second), { discard: true })
    )
    const watched = yield* within(PROBE_TIMEOUT, "The probe", Effect.scoped(watch))
    const [ours, theirs] = marks
    if (ours.size > 1 || theirs.size > 1 || [...ours].some((mark) => theirs.has(mark))) return "shared"
    return Exit.isSuccess(watched) ? "proxied" : undefined
  })

/** Learns, once for each endpoint, what kind of proxy stands there. */
export class Links {
  private readonly known = new Map<Endpoint, Link>()
  private readonly askedIfRouter = new Set<Endpoint>()

  constructor(
    private readonly sql: { readonly routerSql?: string; readonly sessionMarkSql?: string },
    /** Without cleaning, it makes no difference whether sessions are shared. */
    private readonly cleans: boolean
  ) {}

  /** A router can pass for the server itself, so only this question shows it. */
  isRouted(endpoint: Endpoint, ask: Ask): Effect.Effect<boolean, unknown> {
    return Effect.gen(this, function* () {
      if (this.sql.routerSql && !this.askedIfRouter.has(endpoint)) {
        const answer = yield* Effect.either(ask(this.sql.routerSql))
        if (answer._tag === "Right") this.known.set(endpoint, "routed")
        else if (answer.left.reason !== "rejected") return yield* Effect.fail(answer.left)
        this.askedIfRouter.add(endpoint)
      }
      return this.known.get(endpoint) === "routed"
    })
  }

  ofProxy(endpoint: Endpoint, ask: Ask, dialSecond: Second): Effect.Effect<Link> {
    const { sessionMarkSql } = this.sql
    const known = this.known.get(endpoint)
    if (known || !sessionMarkSql || !this.cleans) return Effect.succeed(known ?? "proxied")
    return Effect.map(probe(sessionMarkSql, ask, dialSecond), (link) => {
      if (link) this.known.set(endpoint, link)
      return link ?? "proxied"
    })
  }
}
