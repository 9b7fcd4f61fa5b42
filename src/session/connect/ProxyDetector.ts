import { Effect, Exit, type Scope } from "effect"
import type { Endpoint } from "../../options/target.js"
import { awaiting, within } from "../../pool/fibers.js"
import { type Ask, isRejected, type Link } from "../Wire.js"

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
    const watch = Effect.flatMap(dialSecond, (second) =>
      awaiting(async () => {
        for (const client of ORDER) marks[client].add((await (client === 0 ? first : second)(markSql))[0])
      })
    )
    const watched = yield* within(PROBE_TIMEOUT, "The probe", Effect.scoped(watch))
    const [ours, theirs] = marks
    if (ours.size > 1 || theirs.size > 1 || [...ours].some((mark) => theirs.has(mark))) return "pooled"
    return Exit.isSuccess(watched) ? "proxied" : undefined
  })

/** Learns, once for each endpoint, what kind of proxy stands there. */
export class ProxyDetector {
  /** `undefined` for one that is known only not to be a router. */
  private readonly known = new Map<Endpoint, Link | undefined>()

  constructor(
    private readonly sql: { readonly routerSql?: string; readonly sessionMarkSql?: string },
    /** Without cleaning, it makes no difference whether sessions are shared. */
    private readonly cleans: boolean,
    /** Without a second connection, it takes every proxy for a transaction pooler, which is safe for all of them. */
    private readonly mayDialTwice: boolean
  ) {}

  /** A router can pass for the server itself, so only this question shows it. */
  async isRouted(endpoint: Endpoint, ask: Ask): Promise<boolean> {
    if (this.sql.routerSql && !this.known.has(endpoint)) {
      await ask(this.sql.routerSql).then(
        () => this.known.set(endpoint, "routed"),
        (error) => isRejected(error) || Promise.reject(error)
      )
      this.known.set(endpoint, this.known.get(endpoint))
    }
    return this.known.get(endpoint) === "routed"
  }

  ofProxy(endpoint: Endpoint, ask: Ask, dialSecond: Second): Effect.Effect<Link> {
    const { sessionMarkSql } = this.sql
    const known = this.known.get(endpoint)
    if (known || !sessionMarkSql || !this.cleans) return Effect.succeed(known ?? "proxied")
    if (!this.mayDialTwice) return Effect.succeed("pooled")
    return Effect.map(probe(sessionMarkSql, ask, dialSecond), (link) => {
      if (link) this.known.set(endpoint, link)
      return link ?? "proxied"
    })
  }
}
