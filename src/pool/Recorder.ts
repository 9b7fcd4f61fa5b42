import { Effect } from "effect"
import { remembering } from "../diagnostics/diagnose.js"
import type { Diagnosis } from "../diagnostics/Diagnosis.js"
import type { History } from "../diagnostics/History.js"
import { Incidents, type OpenIncident } from "../diagnostics/Incidents.js"
import { formatMillis } from "../diagnostics/words.js"
import { currentFailure, leaksAt, readDiagnosis } from "./inspect.js"
import { Latch } from "./Latch.js"
import type { Parts } from "./parts.js"

/** An incident ends when there has been no trouble for this long. */
const QUIET = 10_000
/** A wait from here up is trouble, even if it is served. */
export const LONG_WAIT = 1_000
/** This much is trouble if the caller gives up, and shows that an open incident's cause is still there. */
export const NOTICEABLE_WAIT = 100
const LOG_INTERVAL = 10_000
/** The wall clock may be set while the pool runs. */
const DRIFT = 1_000

type Trouble = "timeouts" | "refusals" | "abandoned" | "deadlock" | "connect" | "leak" | "wait"

/** Tells a pool's troubles apart into incidents, and logs them. */
export class Recorder {
  private incidents: Incidents | undefined = undefined
  private lastRefusal: { readonly diagnosis: Diagnosis; readonly at: number } | undefined = undefined
  private loggedAt: Partial<Record<"callers" | "connect", number>> | undefined = undefined
  /** Set while its fiber sleeps for longer than a second. */
  private alarm: Latch | undefined = undefined
  private pause = LONG_WAIT
  private epoch = NaN

  constructor(private readonly parts: Parts) {}

  get isOpen(): boolean {
    return this.incidents?.open !== undefined
  }

  get isAsleep(): boolean {
    return this.alarm !== undefined
  }

  /** Notes one. Its message is logged if it begins an incident or is of a leak, and otherwise once in ten seconds. */
  report(trouble: Trouble, diagnosis: Diagnosis | undefined, message: string, now: number, since: number = now): void {
    const { state, background } = this.parts
    const incidents = (this.incidents ??= new Incidents())
    const turnsAway = trouble === "timeouts" || trouble === "refusals" || trouble === "abandoned"
    // A leak that nobody has felt for a while is another story than what begins now.
    const isFelt = diagnosis !== undefined && trouble !== "leak"
    if (isFelt && this.isMereLeak(now) && (incidents.open!.turnedAway === 0 || diagnosis.verdict !== "leak")) {
      incidents.open!.troubledAt = now
      this.end()
    }
    const begins = !incidents.open && diagnosis !== undefined
    const incident = begins
      ? incidents.begin(trouble === "leak" ? now : Math.min(since, now - state.waiters.longestWait(now)))
      : incidents.open
    if (incident && diagnosis && (begins || !turnsAway || diagnosis !== this.lastRefusal?.diagnosis)) {
      incident.observe(diagnosis, state.waiters.size, now)
    }
    if (incident && turnsAway) incident[trouble]++
    if (incident && isFelt) incident.feltAt = now
    if (turnsAway) this.lastRefusal = { diagnosis: diagnosis!, at: now }
    if (diagnosis) this.touch(now)

    const [loggedAt, kind] = [(this.loggedAt ??= {}), trouble === "connect" ? trouble : "callers"] as const
    if (!begins && trouble !== "leak" && (trouble === "wait" || now - (loggedAt[kind] ?? -Infinity) < LOG_INTERVAL))
      return
    if (trouble !== "leak" && trouble !== "wait") loggedAt[kind] = now
    background.fork(Effect.logWarning(begins ? `${message} Incident ${incident!.id} begins.` : message))
  }

  /** The trouble has lasted until now. */
  touch(now: number): void {
    if (this.incidents?.open) this.incidents.open.troubledAt = now
    this.pause = LONG_WAIT
    this.wake()
  }

  wake(): void {
    this.alarm?.open()
    this.alarm = undefined
  }

  /** One step of its supervised fiber. It looks less and less often at a trouble in which nothing happens. */
  step(): Effect.Effect<void> {
    const { state, settings, background, transition } = this.parts
    const look = (): void => {
      const now = background.now()
      const [open, waited] = [this.incidents?.open, state.waiters.longestWait(now)]
      const isDown = state.open === 0 && currentFailure(this.parts, now) !== undefined
      if (waited >= (open && !this.isMereLeak(now) ? NOTICEABLE_WAIT : LONG_WAIT) && !state.suspended) {
        const { pause } = this
        const diagnosis = readDiagnosis(this.parts, true)
        const message = `Pool "${settings.name}" has kept a caller waiting for ${formatMillis(waited)}. [${diagnosis.verdict}] ${diagnosis.message}`
        this.report("wait", diagnosis, message, now)
        if (waited > pause) this.pause = 2 * pause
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
      if (!isNeeded) this.pause = LONG_WAIT
      if (isNeeded && this.pause <= LONG_WAIT) return Effect.map(Effect.sleep(this.pause), look)
      const woken = (this.alarm = new Latch()).await
      if (!isNeeded) return woken
      return Effect.match(Effect.timeout(woken, this.pause), {
        onFailure: () => ((this.alarm = undefined), look()),
        onSuccess: () => {}
      })
    })
  }

  /** Also for the end of the pool. */
  end(): void {
    if (!this.incidents?.open) return
    const { id, startedAt, endedAt, verdict, timeouts, refusals, abandoned } = this.incidents.end()
    const { background, settings } = this.parts
    const toll = `[${verdict}] It lasted ${formatMillis(endedAt! - startedAt)}; ${timeouts} timed out, ${refusals} were refused and ${abandoned} gave up.`
    this.lastRefusal = undefined
    background.fork(Effect.logInfo(`Incident ${id} of pool "${settings.name}" has ended. ${toll}`))
  }

  diagnose(): Diagnosis {
    const present = readDiagnosis(this.parts, false)
    const [last, open] = [this.lastRefusal, this.incidents?.open]
    const ago = this.parts.background.now() - (last?.at ?? -Infinity)
    return last && open && ago < QUIET ? remembering(present, last.diagnosis, open.turnedAway, ago) : present
  }

  history(): History {
    const { background, monitor } = this.parts
    const now = background.now()
    const epoch = background.wallTime() - now
    if (!(Math.abs(epoch - this.epoch) < DRIFT)) this.epoch = Math.round(epoch)
    return { samples: monitor.readSamples(now, this.epoch), incidents: this.incidents?.read(this.epoch) ?? [] }
  }

  private isStillLeaking(open: OpenIncident, now: number): boolean {
    const isOfLeak = open.turnedAway === 0 || open.read(undefined).verdict === "leak"
    return isOfLeak && this.parts.state.loans.some((loan) => leaksAt(this.parts, loan, now) <= now)
  }

  private isMereLeak(now: number): boolean {
    const open = this.incidents?.open
    return open !== undefined && now - open.feltAt > QUIET && open.read(undefined).verdict === "leak"
  }
}
