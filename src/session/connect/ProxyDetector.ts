import { Effect, Exit, type Scope } from "effect"
import type { Endpoint } from "../../options/target.js"
import { awaiting, within } from "../../pool/fibers.js"
import { type Ask, isRejected, type Link } from "../Wire.js"

type DialSecond = Effect.Effect<Ask, unknown, Scope.Scope>

const PROBE_TIMEOUT = 2_000
/** Which of two clients asks next. This order exposes a pooler that reuses its newest session, and one that rotates. */
const ORDER = [0, 0, 1, 1, 0, 1, 0, 1] as const

/**
 * Finds out whether a proxy pools its server sessions. Two clients each ask which session they have reached: behind a
 * transaction pooler the answers change or coincide. `undefined` if the second gets no answer, as from a full proxy.
 */
const detectPooling = (markSql: string, first: Ask, dialSecond: DialSecond): Effect.Effect<Link | undefined> =>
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
  /** An entry of `undefined` means that the endpoint is not a router, and that nothing else is known yet. */
  private readonly known = new Map<string, Link | undefined>()

  constructor(
    private readonly sql: { readonly routerSql?: string; readonly sessionMarkSql?: string },
    /** Without cleaning, it makes no difference whether sessions are pooled. */
    private readonly cleans: boolean,
    /** False under a budget. Every proxy is then treated as a transaction pooler, which is safe for all kinds. */
    private readonly mayDialTwice: boolean
  ) {}

  /** A router such as Pgpool-II can look like the server itself. It is found by a statement that only a router accepts. */
  async isRouted({ host, port }: Endpoint, ask: Ask): Promise<boolean> {
    const endpoint = `${host} ${port}`
    if (this.sql.routerSql && !this.known.has(endpoint)) {
      await ask(this.sql.routerSql).then(
        () => this.known.set(endpoint, "routed"),
        (error) => isRejected(error) || Promise.reject(error)
      )
      this.known.set(endpoint, this.known.get(endpoint))
    }
    return this.known.get(endpoint) === "routed"
  }

  /** For an endpoint that is known to be a proxy of some kind. */
  ofProxy({ host, port }: Endpoint, ask: Ask, dialSecond: DialSecond): Effect.Effect<Link> {
    const endpoint = `${host} ${port}`
    const { sessionMarkSql } = this.sql
    const known = this.known.get(endpoint)
    if (known || !sessionMarkSql || !this.cleans) return Effect.succeed(known ?? "proxied")
    if (!this.mayDialTwice) return Effect.succeed("pooled")
    return Effect.map(detectPooling(sessionMarkSql, ask, dialSecond), (link) => {
      if (link) this.known.set(endpoint, link)
      return link ?? "proxied"
    })
  }
}
