import type { Diagnosis, Verdict } from "./Diagnosis.js"
import type { Incident } from "./History.js"

const MOST_INCIDENTS = 50
/** An incident keeps this many source lines, and this many loans for each. */
const MOST_SHOWN = 10

interface Moment extends Pick<Incident, "verdict" | "message" | "holders"> {
  readonly pending: number
  /** How much of the incident has had this verdict. */
  weight: number
}

/** An incident that is under way. */
export class OpenIncident {
  timeouts = 0
  refusals = 0
  abandoned = 0
  troubledAt: number
  /** When a caller was last affected, or else when it started. */
  callerAffectedAt: number
  /** For each verdict, the moment at which most callers were waiting. */
  private readonly moments = new Map<Verdict, Moment>()

  constructor(
    readonly id: number,
    readonly startedAt: number
  ) {
    this.troubledAt = this.callerAffectedAt = startedAt
  }

  get turnedAway(): number {
    return this.timeouts + this.refusals + this.abandoned
  }

  observe({ verdict, message, holders }: Diagnosis, pending: number, now: number): void {
    const known = this.moments.get(verdict)
    const weight = (known?.weight ?? 0) + 1 + pending
    this.troubledAt = now
    if (known && pending < known.pending) return void (known.weight = weight)
    const shown = holders.slice(0, MOST_SHOWN).map((it) => ({ ...it, loans: it.loans.slice(0, MOST_SHOWN) }))
    this.moments.set(verdict, { verdict, message, holders: shown, pending, weight })
  }

  /**
   * Reports the verdict that the incident has had most. A leak first looks like `held-idle` or `held-long`, so those
   * count towards it. Its backlog then looks like `undersized`, which does not count.
   */
  read(endedAt: number | undefined): Incident {
    const { moments, id, startedAt, timeouts, refusals, abandoned } = this
    const weightOf = (verdict: Verdict): number => moments.get(verdict)?.weight ?? 0
    const score = ({ verdict, weight }: Moment): number =>
      /^(full|healthy)$/.test(verdict) || (verdict === "undersized" && moments.has("leak"))
        ? 0
        : weight + (verdict === "leak" ? weightOf("held-idle") + weightOf("held-long") : 0)
    const { verdict, message, holders } = [...moments.values()].reduce((a, b) => (score(b) > score(a) ? b : a))
    return { id, startedAt, endedAt, verdict, message, holders, timeouts, refusals, abandoned }
  }
}

/** The last incidents of one pool, on its own clock. */
export class Incidents {
  open: OpenIncident | undefined = undefined
  private readonly ended: Array<Incident> = []

  begin(now: number): OpenIncident {
    return (this.open = new OpenIncident((this.ended.at(-1)?.id ?? 0) + 1, now))
  }

  end(): Incident {
    const incident = this.open!.read(this.open!.troubledAt)
    this.open = undefined
    if (this.ended.push(incident) > MOST_INCIDENTS) this.ended.shift()
    return incident
  }

  read(epoch: number): Array<Incident> {
    const dated = (time: number): number => Math.round(epoch + time)
    return [...this.ended, ...(this.open ? [this.open.read(undefined)] : [])].slice(-MOST_INCIDENTS).map((it) => ({
      ...it,
      startedAt: dated(it.startedAt),
      endedAt: it.endedAt === undefined ? undefined : dated(it.endedAt)
    }))
  }
}
