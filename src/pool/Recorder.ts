import { Effect } from "effect"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import type { History } from "../diagnostics/History.js"
import { Incidents, type OpenIncident } from "../diagnostics/Incidents.js"
import { describeCounts, duringIncident } from "../diagnostics/recovering.js"
import { formatMillis } from "../diagnostics/words.js"
import { currentFailure, leaksAt, readDiagnosis } from "./inspect.js"
import { Latch } from "./Latch.js"
import type { Parts } from "./parts.js"

/** An incident ends when there has been no trouble for this long. */
const QUIET = 10_000
/** A wait this long counts as trouble, even if the caller is served. */
export const LONG_WAIT = 1_000
/** A wait this long counts as trouble if the caller gives up. It also keeps an open incident going. */
export const NOTICEABLE_WAIT = 100
/** Callers that queue, however briefly, at this many looks in a row are an incident too, so that the list agrees with the verdict. */
const QUEUEING_LOOKS = 4
const LOG_INTERVAL = 10_000
/** The history's times are moved when the wall clock has been set by more than this. */
const DRIFT = 1_000

type Trouble = "timeouts" | "refusals" | "abandoned" | "deadlock" | "connect" | "leak" | "wait" | "queueing"

/** Groups a pool's troubles, such as timeouts, failed connects and leaks, into incidents, and logs them. */
export class Recorder {
  private incidents: Incidents | undefined = undefined
  private lastRefusal: { readonly diagnosis: Diagnosis; readonly at: number } | undefined = undefined
  private loggedAt: Partial<Record<"callers" | "connect", number>> | undefined = undefined
  /** Set while its fiber sleeps for longer than a second. */
  private alarm: Latch | undefined = undefined
  /** How long the fiber sleeps before its next look. */
  private pause = LONG_WAIT
  /** At how many looks in a row callers have been queueing. */
  private queueingLooks = 0
  /** The wall time at which the pool's own clock read 0. */
  private epoch = NaN

  constructor(private readonly parts: Parts) {}

  get isOpen(): boolean {
    return this.incidents?.open !== undefined
  }

  /** An incident is open, and callers have done more than queue briefly. */
  get isSerious(): boolean {
    return this.incidents?.open?.isSerious === true || this.incidents?.latest?.isSerious === true
  }

  /** Callers wait, or have just been turned away. */
  isStarved(now: number): boolean {
    const { waiters, suspended } = this.parts.state
    return !suspended && (waiters.size > 0 || now - (this.lastRefusal?.at ?? -Infinity) < LONG_WAIT)
  }

  get isAsleep(): boolean {
    return this.alarm !== undefined
  }

  /**
   * Records a trouble. `message` is logged if it begins an incident or reports a leak, and otherwise at most once in
   * ten seconds. Without a `diagnosis`, it begins no incident.
   */
  report(trouble: Trouble, diagnosis: Diagnosis | undefined, message: string, now: number, since: number = now): void {
    const { state, background } = this.parts
    const incidents = (this.incidents ??= new Incidents())
    const turnsAway = trouble === "timeouts" || trouble === "refusals" || trouble === "abandoned"
    // A leak can keep an incident open for hours without affecting any caller. New trouble gets an incident of its own.
    const affectsCallers = diagnosis !== undefined && trouble !== "leak"
    if (
      affectsCallers &&
      this.isQuietLeak(now) &&
      (incidents.latest!.turnedAway === 0 || diagnosis.verdict !== "leak")
    ) {
      incidents.latest!.troubledAt = now
      this.end()
    }
    const waitingSince = Math.min(since, now - state.waiters.longestWait(now))
    const isNew =
      diagnosis !== undefined && (!incidents.open || !turnsAway || diagnosis !== this.lastRefusal?.diagnosis)
    if (isNew && incidents.open && affectsCallers) incidents.sortByCause(diagnosis, now)
    const wasSerious = this.isSerious
    const incident = incidents.latest ?? (diagnosis && incidents.begin(trouble === "leak" ? now : waitingSince))
    if (isNew) incident!.observe(diagnosis, state.waiters.size, now)
    if (incident && turnsAway) incident[trouble]++
    if (incident && affectsCallers) incident.callerAffectedAt = now
    if (diagnosis && trouble !== "queueing") incident!.isSerious = true
    if (turnsAway) this.lastRefusal = { diagnosis: diagnosis!, at: now }
    if (diagnosis) this.touch(now)

    const hasNewCause = incidents.hasNewCause(false)
    if (hasNewCause) this.endOpen(true)
    const begins = this.isSerious && (hasNewCause || !wasSerious)
    if (this.shouldLog(trouble, begins, now))
      background.fork(Effect.logWarning(begins ? `${message} Incident ${incident!.id} begins.` : message))
  }

  /** More is known now about the cause of the open incident. */
  review(now: number): void {
    if (this.isOpen && this.isStarved(now)) this.noteWait("queueing", now)
  }

  private noteWait(trouble: "wait" | "queueing", now: number, since: number = now): void {
    const { state, settings } = this.parts
    const diagnosis = readDiagnosis(this.parts, true)
    const waited = formatMillis(state.waiters.longestWait(now))
    const message = `Pool "${settings.name}" has kept a caller waiting for ${waited}. [${diagnosis.verdict}] ${diagnosis.message}`
    this.report(trouble, diagnosis, message, now, since)
  }

  private shouldLog(trouble: Trouble, beginsIncident: boolean, now: number): boolean {
    if (trouble === "leak") return true
    if (trouble === "wait" || trouble === "queueing") return beginsIncident
    const loggedAt = (this.loggedAt ??= {})
    const topic = trouble === "connect" ? "connect" : "callers"
    if (!beginsIncident && now - (loggedAt[topic] ?? -Infinity) < LOG_INTERVAL) return false
    loggedAt[topic] = now
    return true
  }

  /** The trouble has lasted until now. */
  touch(now: number): void {
    if (this.incidents?.latest) this.incidents.latest.troubledAt = now
    this.pause = LONG_WAIT
    this.wake()
  }

  wake(): void {
    this.alarm?.open()
    this.alarm = undefined
  }

  /**
   * One step of its supervised fiber, which reports long waits and ends incidents. It backs off while nothing changes.
   */
  step(): Effect.Effect<void> {
    const { state, background, transition } = this.parts
    const look = (): void => {
      const now = background.now()
      const [open, waited] = [this.incidents?.latest, state.waiters.longestWait(now)]
      const isDown = state.open === 0 && currentFailure(this.parts, now) !== undefined
      this.queueingLooks = state.waiters.size > 0 && state.lent > 0 && !state.suspended ? this.queueingLooks + 1 : 0
      if (waited >= (this.isSerious && !this.isQuietLeak(now) ? NOTICEABLE_WAIT : LONG_WAIT) && !state.suspended) {
        const { pause } = this
        this.noteWait("wait", now)
        if (waited > pause) this.pause = 2 * pause
      } else if (this.queueingLooks >= QUEUEING_LOOKS) {
        this.noteWait("queueing", now, now - QUEUEING_LOOKS * LONG_WAIT)
      } else if (open && (isDown || this.isStillLeaking(open, now))) {
        open.troubledAt = now
        this.pause *= 2
      } else if (open && now - open.troubledAt >= QUIET) {
        this.end()
        transition(() => {})
      } else {
        this.pause = open
          ? Math.min(LONG_WAIT, Math.ceil(open.troubledAt + QUIET - now))
          : state.suspended
            ? 2 * this.pause
            : LONG_WAIT
      }
    }
    return Effect.suspend(() => {
      const isNeeded = this.isOpen || state.waiters.size > 0
      if (!isNeeded) [this.pause, this.queueingLooks] = [LONG_WAIT, 0]
      if (isNeeded && this.pause <= LONG_WAIT) return Effect.map(Effect.sleep(this.pause), look)
      const woken = (this.alarm = new Latch()).await
      if (!isNeeded) return woken
      return Effect.match(Effect.timeout(woken, this.pause), {
        onFailure: () => {
          this.alarm = undefined
          look()
        },
        onSuccess: () => {}
      })
    })
  }

  /** Ends the open incident, if there is one. */
  end(): void {
    if (this.incidents?.hasNewCause(true)) {
      this.endOpen(true)
      // It was too brief to be told from the one before until now.
      const { id, verdict, message } = this.incidents.readOpen()!
      const start = `Pool "${this.parts.settings.name}" had other trouble too. [${verdict}] ${message} Incident ${id} begins.`
      if (this.isSerious) this.parts.background.fork(Effect.logWarning(start))
    }
    if (this.isOpen) this.endOpen(false)
    this.lastRefusal = undefined
  }

  private endOpen(hasNewCause: boolean): void {
    const { background, settings } = this.parts
    const wasLogged = hasNewCause ? this.incidents!.open!.isSerious : this.isSerious
    const incident = this.incidents!.end(hasNewCause)
    const { id, startedAt, endedAt, verdict } = incident
    const summary = `[${verdict}] It lasted ${formatMillis(endedAt! - startedAt)}; ${describeCounts(incident)}.`
    if (wasLogged) background.fork(Effect.logInfo(`Incident ${id} of pool "${settings.name}" has ended. ${summary}`))
  }

  diagnose(): Diagnosis {
    const present = readDiagnosis(this.parts, false)
    const [last, open] = [this.lastRefusal, this.incidents?.readOpen()]
    const ago = this.parts.background.now() - (last?.at ?? -Infinity)
    return open ? duringIncident(present, open, ago < QUIET ? last!.diagnosis : undefined, ago) : present
  }

  history(): History {
    const { background, monitor } = this.parts
    const now = background.now()
    const epoch = background.wallTime() - now
    if (!(Math.abs(epoch - this.epoch) < DRIFT)) this.epoch = Math.round(epoch)
    return { samples: monitor.readSamples(now, this.epoch), incidents: this.incidents?.read(this.epoch) ?? [] }
  }

  private isStillLeaking(open: OpenIncident, now: number): boolean {
    const isOfLeak = open.turnedAway === 0 || open.verdict === "leak"
    return isOfLeak && this.parts.state.loans.some((loan) => leaksAt(this.parts, loan, now) <= now)
  }

  /** Whether the open incident is a leak that has affected no caller for `QUIET`. */
  private isQuietLeak(now: number): boolean {
    const open = this.incidents?.latest
    return open !== undefined && now - open.callerAffectedAt > QUIET && open.verdict === "leak"
  }
}
