import type { Diagnosis, Verdict } from "./Diagnosis.js"
import type { Incident } from "./History.js"
import { isUnrecorded } from "./site.js"

const MOST_INCIDENTS = 50
/** An incident keeps this many source lines, and this many loans for each. */
const MOST_SHOWN = 10
/** Another cause gets an incident of its own when it has lasted this long without the first. */
const NEW_CAUSE_AFTER = 2_000
/** The backlog that any trouble leaves looks like `undersized` for a while. */
const BACKLOG = 5_000

type Evidence = Pick<Incident, "verdict" | "message" | "holders" | "blocker" | "lockChain">

interface Moment extends Evidence {
  readonly pending: number
  /** How much of the incident has had this verdict. */
  weight: number
}

const showsNoCause = /^(full|healthy)$/
/** One line can have any of these in turn, as a loan that is held grows into a leak, or others come to wait for its lock. */
const ofHolding = /^(held-idle|held-long|leak|nested-acquire|lock-wait)$/
const blamesNoLine = /^(undersized|unreachable|budget-spent|suspended|closed)$/

const culpritOf = ({ blocker, holders }: Evidence): string | undefined =>
  blocker ? (blocker.site ?? blocker.applicationName) : holders[0]?.site

const haveOneCause = (first: Evidence, next: Evidence): boolean => {
  if (first.verdict !== next.verdict && !(ofHolding.test(first.verdict) && ofHolding.test(next.verdict))) return false
  const [culprit, nextCulprit] = [culpritOf(first), culpritOf(next)]
  if (blamesNoLine.test(next.verdict) || [culprit, nextCulprit].some((it) => !it || isUnrecorded(it))) return true
  // Two lines that are at fault together take turns at the top.
  const isStillAtFault = ({ site, count }: Evidence["holders"][number]): boolean =>
    site === culprit && 2 * count >= next.holders[0]!.count
  return culprit === nextCulprit || next.holders.some(isStillAtFault)
}

/** An incident that is under way. */
export class OpenIncident {
  timeouts = 0
  refusals = 0
  abandoned = 0
  troubledAt: number
  /** When a caller was last affected, or else when it started. */
  callerAffectedAt: number
  /** False while callers have only queued, briefly each. Such an incident is not logged. */
  isSerious = false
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

  observe({ verdict, message, holders, blocker, lockChain }: Diagnosis, pending: number, now: number): void {
    const shown = holders.slice(0, MOST_SHOWN).map((it) => ({ ...it, loans: it.loans.slice(0, MOST_SHOWN) }))
    const locks = blocker && lockChain && { blocker, lockChain }
    this.troubledAt = now
    this.add({ verdict, message, holders: shown, ...locks, pending, weight: 1 + pending })
  }

  /** `other` has turned out to be a part of this one. */
  absorb(other: OpenIncident): void {
    for (const count of ["timeouts", "refusals", "abandoned"] as const) this[count] += other[count]
    for (const time of ["troubledAt", "callerAffectedAt"] as const) this[time] = Math.max(this[time], other[time])
    this.isSerious ||= other.isSerious
    for (const moment of other.moments.values()) this.add({ ...moment })
  }

  /** Whether the diagnosis shows the cause that this incident has, or either shows none. */
  fits(diagnosis: Diagnosis): boolean {
    const { worst } = this
    return showsNoCause.test(worst.verdict) || showsNoCause.test(diagnosis.verdict) || haveOneCause(worst, diagnosis)
  }

  get verdict(): Verdict {
    return this.worst.verdict
  }

  read(endedAt: number | undefined): Incident {
    const { id, startedAt, timeouts, refusals, abandoned } = this
    const { pending, weight, ...evidence } = this.worst
    return { id, startedAt, endedAt, ...evidence, timeouts, refusals, abandoned }
  }

  private add(moment: Moment): void {
    const known = this.moments.get(moment.verdict)
    const kept = known && moment.pending < known.pending ? known : moment
    kept.weight = moment.weight + (known?.weight ?? 0)
    this.moments.set(moment.verdict, kept)
  }

  /**
   * Of the verdict that the incident has had most. A leak first looks like `held-idle` or `held-long`, so those count
   * towards it. Its backlog then looks like `undersized`, which does not count.
   */
  private get worst(): Moment {
    const { moments } = this
    const weightOf = (verdict: Verdict): number => moments.get(verdict)?.weight ?? 0
    const score = ({ verdict, weight }: Moment): number =>
      showsNoCause.test(verdict) || (verdict === "undersized" && moments.has("leak"))
        ? 0
        : weight + (verdict === "leak" ? weightOf("held-idle") + weightOf("held-long") : 0)
    return [...moments.values()].reduce((a, b) => (score(b) > score(a) ? b : a))
  }
}

/** The last incidents of one pool, on its own clock. */
export class Incidents {
  open: OpenIncident | undefined = undefined
  /** What has happened since another cause first showed. It becomes the next incident, or a part of the open one. */
  private next: OpenIncident | undefined = undefined
  private readonly ended: Array<{ readonly incident: Incident; readonly isSerious: boolean }> = []
  private count = 0

  /** The one that trouble is counted in now. */
  get latest(): OpenIncident | undefined {
    return this.next ?? this.open
  }

  begin(now: number): OpenIncident {
    return (this.open = new OpenIncident(++this.count, now))
  }

  /** Call it before the open incident, or `latest`, observes this diagnosis. */
  sortByCause(diagnosis: Diagnosis, now: number): void {
    const { open, next } = this
    if (!open || showsNoCause.test(diagnosis.verdict)) return
    const isOfOpen = open.fits(diagnosis)
    if (next && (isOfOpen || !next.fits(diagnosis))) this.mergeNext()
    if (!isOfOpen) this.next ??= new OpenIncident(this.count + 1, now)
  }

  /** Whether the other cause has lasted long enough. When the trouble `isOver`, it need only have turned a caller away. */
  hasNewCause(isOver: boolean): boolean {
    const { next } = this
    if (!next) return false
    // Its start is logged at once, with its number, so it must not turn into a part of mere queueing.
    if (next.isSerious && !this.open!.isSerious) return true
    const length = next.troubledAt - next.startedAt
    return next.verdict === "undersized"
      ? length >= BACKLOG
      : length >= NEW_CAUSE_AFTER || (isOver && next.turnedAway > 0)
  }

  /** Ends the open incident. With `hasNewCause`, the next one is then open. */
  end(hasNewCause: boolean): Incident {
    if (!hasNewCause) this.mergeNext()
    const { open, ended } = this
    const incident = open!.read(Math.min(open!.troubledAt, this.next?.startedAt ?? Infinity))
    this.open = this.next
    this.next = undefined
    if (this.open) this.count++
    ended.push({ incident, isSerious: open!.isSerious })
    // Mere queueing makes way first.
    if (ended.length > MOST_INCIDENTS)
      ended.splice(
        Math.max(
          0,
          ended.findIndex(({ isSerious }) => !isSerious)
        ),
        1
      )
    return incident
  }

  /** The open incident, with all that may yet turn out to be the next one's. */
  readOpen(): Incident | undefined {
    const { open, next } = this
    if (!open || !next) return open?.read(undefined)
    const sum = (count: "timeouts" | "refusals" | "abandoned"): number => open[count] + next[count]
    return {
      ...open.read(undefined),
      timeouts: sum("timeouts"),
      refusals: sum("refusals"),
      abandoned: sum("abandoned")
    }
  }

  read(epoch: number): Array<Incident> {
    const dated = (time: number): number => Math.round(epoch + time)
    const all = [...this.ended.map(({ incident }) => incident), ...(this.open ? [this.readOpen()!] : [])]
    return all.slice(-MOST_INCIDENTS).map((it) => ({
      ...it,
      startedAt: dated(it.startedAt),
      endedAt: it.endedAt === undefined ? undefined : dated(it.endedAt)
    }))
  }

  private mergeNext(): void {
    // Brief queueing for another reason is no part of it.
    if (this.next?.isSerious) this.open!.absorb(this.next)
    this.next = undefined
  }
}
