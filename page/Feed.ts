import type { PoolReport } from "../src/diagnostics/PoolReport.js"

const INTERVAL = 1_000
const PATIENCE = 5_000
/** Figures older than this are shown as out of date. */
const FRESH = 3_500
/** Behind a load balancer, the instance that is shown answers again within this time. If not, it has been replaced. */
const LOYALTY = 15_000

const isReport = (value: unknown): value is PoolReport => {
  const { stats, diagnosis, history, instance } = (value ?? {}) as Partial<PoolReport>
  return Boolean(stats?.name !== undefined && diagnosis?.holders && history?.samples && instance)
}

const fetchReports = async (): Promise<Array<PoolReport>> => {
  const url = location.origin + location.pathname + location.search
  const request = { headers: { accept: "application/json" }, signal: AbortSignal.timeout(PATIENCE) }
  const response = await fetch(url, { ...request, redirect: "manual" }).catch(() => {
    throw new Error("The server does not answer.")
  })
  const logIn = "You may have to log in again."
  if (response.type === "opaqueredirect") throw new Error(`The server sends this page elsewhere. ${logIn}`)
  if (response.status === 401 || response.status === 403) throw new Error(`Access is refused. ${logIn}`)
  if (!response.ok) throw new Error(`The server answers with HTTP ${response.status}.`)
  const body: unknown = await response.json().catch(() => undefined)
  if (Array.isArray(body) && body.every(isReport)) return body
  throw new Error(`Something else has answered in the pool's place. ${logIn}`)
}

/** The latest figures of one instance, and how far they can be trusted. */
export class Feed {
  reports: ReadonlyArray<PoolReport> = []
  /** Why the last request brought no figures. */
  private failure: string | undefined = undefined
  private other: ReadonlyArray<PoolReport> | undefined = undefined
  private receivedAt: number | undefined = undefined
  /** The instance that was shown before this one. */
  replaced: string | undefined = undefined

  /** `wanted` names the instance to change to as soon as it answers. */
  constructor(private readonly wanted: () => string | undefined) {}

  get instance(): string | undefined {
    return this.reports[0]?.instance
  }

  /** By the wall clock, which goes on while a laptop sleeps. */
  get age(): number | undefined {
    return this.receivedAt === undefined ? undefined : Date.now() - this.receivedAt
  }

  /** Set when the figures do not show the present. */
  get trouble(): string | undefined {
    if (this.failure || (this.age ?? 0) < FRESH) return this.failure
    return this.other
      ? `Another instance, ${this.other[0]?.instance}, is answering in its place.`
      : "The server does not answer."
  }

  async follow(onChange: () => void): Promise<never> {
    while (true) {
      await fetchReports().then(
        (reports) => this.accept(reports),
        (error: Error) => (this.failure = error.message)
      )
      onChange()
      await new Promise((resolve) => setTimeout(resolve, INTERVAL))
    }
  }

  private accept(reports: ReadonlyArray<PoolReport>): void {
    const instance = reports[0]?.instance
    const isOther = this.instance !== undefined && instance !== this.instance
    const isWanted = instance !== undefined && instance === this.wanted()
    this.failure = undefined
    this.other = isOther && !isWanted && this.age! < LOYALTY ? reports : undefined
    if (this.other) return
    if (isOther) this.replaced = isWanted ? undefined : this.instance
    this.reports = reports
    this.receivedAt = Date.now()
  }
}
