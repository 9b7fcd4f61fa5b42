import { clearInterval, setInterval } from "node:timers"
import {
  cleaningFailed,
  type Link,
  type Statement,
  type Terms,
  type WireContext,
  type WireEvents
} from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"
import { SettingsApplier, explainFailure } from "./SettingsApplier.js"
import type { Cleaner } from "../reset/Cleaner.js"
import { afterCommit, asPassenger, BEGIN, CHECK_CONSTRAINTS, fitsExtended } from "./frame.js"
import { type Frame, frame, opening, ROLLBACK } from "./frame.js"
import { type Failure, type Packet, type Pipeline, type Passenger, type Step, step } from "../protocol/Pipeline.js"
import type { Question } from "../connect/askEach.js"

/** An empty transaction, which keeps a pooler from giving the session to somebody else. */
const PIN = [
  BEGIN,
  step(`SELECT pg_catalog.set_config(name, '0', true)
    FROM (VALUES ('idle_in_transaction_session_timeout'), ('transaction_timeout')) timeouts (name)
    WHERE pg_catalog.current_setting(name, true) IS NOT NULL`)
].map((step): Step => ({ ...step, cleans: true }))
/** A pooler may close a connection whose transaction is idle, so the pin is replaced this often, in real time. */
const PIN_LIFETIME = 400
const END_OURS: Step = { ...ROLLBACK, cleans: true }
const WRITES_ITSELF: Passenger = { messages: [], endsPacket: true }
export const HAS_WRITTEN: Question = { text: "SELECT pg_catalog.txid_current_if_assigned()", columns: 1 }
const ASK_IF_WRITTEN = step(HAS_WRITTEN.text)
const neverWrites = words(
  "begin start commit end rollback abort savepoint release set reset show lock declare close listen"
)

/** One statement on its way through. */
export interface Trip {
  readonly statement: Statement
  readonly traits: Traits
  /** What pg wrote for it. `discarded` is true when the server will have dropped all named statements by then. */
  readonly messages?: (discarded: boolean) => ReadonlyArray<Buffer>
  /** Those messages are one simple query. */
  readonly isSimple?: boolean
  /** A cursor or COPY has this instead, which lets it write for itself. */
  readonly start?: () => void
  /** `told` is false for an error that pg has not had. */
  readonly done: (error: Error | undefined, told: boolean) => void
}

/** One attempt at a trip. */
interface Leg {
  readonly trip: Trip
  readonly framed: Frame
  readonly shared: boolean
  /** These two are as they were before it. */
  readonly transaction: StatementPlanner["transaction"]
  readonly carried: boolean
}

/** Decides what travels with each statement: cleaning, BEGIN, and what a pooler needs. It owns that state. */
export class StatementPlanner {
  /** The server answers `HAS_WRITTEN`. */
  tellsWrites = false
  private cleaner: Cleaner | undefined = undefined
  private readonly applier = new SettingsApplier()
  #link: Link = "proxied"
  /** A BEGIN that waits for the transaction's first statement. */
  private opener: Step | undefined = undefined
  /** The transaction that the server has open, if any, is not the borrower's. */
  private oursIsOpen = false
  /** The loan keeps its server session behind a pooler. */
  private pinned = false
  /** A pin has carried the session past the end of a transaction, so the borrower may rely on what is in it. */
  private carried = false
  private lostSession = false
  private pinTimer: NodeJS.Timeout | undefined = undefined
  private isRenewingPin = false

  constructor(
    private readonly pipeline: Pipeline,
    private readonly context: WireContext,
    private readonly events: WireEvents,
    private readonly kill: (error: Error) => void
  ) {}

  get link(): Link {
    return this.#link
  }

  get transaction(): "none" | "open" | "failed" {
    const { status } = this.pipeline
    if (status === "I" || this.oursIsOpen || this.cleaner?.owed) return this.opener ? "open" : "none"
    return status === "E" ? "failed" : "open"
  }

  /** No packet is in flight that could change the status. */
  private get isSettled(): boolean {
    return this.pipeline.idle || this.isRenewingPin
  }

  use(link: Link, cleaner: Cleaner | undefined): void {
    this.#link = link
    this.cleaner = cleaner
  }

  beginLater(terms: Terms): void {
    this.opener = {
      bytes: opening(terms).bytes,
      count: 1,
      onDone: () => (this.opener = undefined)
    }
  }

  /** Returns false when a transaction is open or the cleaning may be slow, which must not be left to the next borrower. */
  endLoan(): boolean {
    const leftOpen = this.isSettled && this.pipeline.status !== "I"
    // Behind a pooler, a session that is no longer ours was cleaned as it went.
    this.cleaner?.endLoan(this.#link === "shared" ? leftOpen : undefined)
    this.applier.endLoan()
    this.opener = undefined
    this.oursIsOpen ||= leftOpen
    this.pinned = this.carried = this.lostSession = false
    this.stopRenewingPin()
    return !leftOpen && !this.cleaner?.mayBeSlow
  }

  /** Rolls back and cleans, in a packet of its own. */
  clean(done: (error?: Error) => void): void {
    const before = this.clearing(false, this.#link !== "shared")
    if (before.length === 0) return done()
    const finish = (failure: Failure | undefined): void => {
      this.oursIsOpen = true
      if (!failure) return done()
      if (!this.cleaner?.failed(failure.error)) return done(cleaningFailed(failure.error))
      // A statement that is already on its way has a cleaning of its own.
      if (this.pipeline.idle) this.clean(done)
    }
    this.pipeline.sendSteps(before, finish)
  }

  stopRenewingPin(): void {
    clearInterval(this.pinTimer)
    this.pinTimer = undefined
  }

  private renewPin(): void {
    const { pipeline } = this
    if (!this.carried || !this.oursIsOpen || !pipeline.idle || pipeline.status !== "T") return
    this.isRenewingPin = true
    pipeline.send({ before: [END_OURS, ...PIN], done: () => (this.isRenewingPin = false) })
  }

  send(trip: Trip): void {
    const { statement, traits } = trip
    if (this.lostSession)
      return this.kill(new Error("the pooler took this loan's session back when a statement failed"))
    const { transaction, cleaner, pipeline } = this
    const shared = this.#link === "shared" && cleaner !== undefined && this.needsSession(statement, traits)
    const isFresh = transaction === "none" || this.opener !== undefined
    const joins = this.mayJoin(trip)
    const place = {
      transaction,
      shared,
      joins,
      whole: trip.messages !== undefined,
      hasSettings: this.applier.isInSession,
      isFresh,
      link: this.#link,
      cleans: !!cleaner
    }
    const stale = statement.internal ? undefined : cleaner?.sequences.refusal(traits)
    const applying = stale ?? this.applier.before(statement, traits, place)
    if (applying instanceof Error) return process.nextTick(trip.done, applying, false)
    const framed = frame(statement, traits, place, applying?.needsTransaction)
    const leg: Leg = { trip, framed, shared, transaction, carried: this.carried }

    const discarded = cleaner !== undefined && cleaner.dropsNames && (cleaner.owed || shared)
    const before = this.clearing(shared && pipeline.status === "I", true)
    if (!statement.internal) cleaner?.note(traits)
    if (this.opener) before.push(this.opener)
    if (applying && !applying.needsTransaction) before.push(...applying.steps)
    for (const step of framed.before) before.push(step)
    if (applying?.needsTransaction) before.push(...applying.steps)

    const check = this.writeCheck(statement, traits)
    const hasFollowers = check !== undefined || framed.after.length > 0 || framed.releases === true
    const passenger =
      trip.messages && asPassenger(trip.messages(discarded), joins && (before.length > 0 || hasFollowers))
    if (check && !joins) check.onRow!(["it may have"])
    if (!passenger || !joins) return this.sendApart(leg, before, passenger)
    const after = hasFollowers ? [...(check ? [check] : []), ...this.closing(framed)] : undefined
    if (framed.partsBehind) this.sendWithParting(leg, { before, passenger, after })
    else pipeline.send({ before, passenger, after, done: (failure) => this.arrive(leg, failure, true) })
  }

  /** Whether the pool's steps may share the statement's packet. */
  private mayJoin({ messages, isSimple, statement, traits }: Trip): boolean {
    const { cleaner } = this
    // A router picks one server for all that shares a packet.
    if (!messages || (isSimple && !fitsExtended(statement, traits)) || this.#link === "routed") return false
    // `reset: "never"` is for servers and proxies that may take only what the plain driver sends.
    if (!cleaner) return statement.settings !== undefined
    return this.#link === "shared" || !(cleaner.owed && cleaner.onlyDiscards)
  }

  /** The reads of a packet have transactions of their own, and the loan ends with them. */
  sendReads(reads: Step, traits: Traits, done: (error: Error | undefined) => void): void {
    const cleaner = this.cleaner!
    const shared = this.#link === "shared"
    const before = this.clearing(shared && this.pipeline.status === "I", true)
    cleaner.note(traits)
    before.push(reads, ...(shared ? this.parting() : []))
    const arrive = (failure: Failure | undefined): void => {
      this.oursIsOpen = true
      if (!failure) return done(undefined)
      const { step, error } = failure
      if (step?.cleans && !cleaner.failed(error)) this.kill(cleaningFailed(error))
      else this.recover(shared, () => done(error))
    }
    this.pipeline.send({ before, done: arrive })
  }

  /** `closed` when the frame's last steps were in the packet. */
  private arrive(leg: Leg, failure: Failure | undefined, closed: boolean): void {
    const { trip, framed, shared, transaction, carried } = leg
    const failed = failure?.step
    if (failure && failed?.cleans && !failure.reached) return this.retry(trip, failure)
    if (failed?.assigns) explainFailure(failure!.error, failed.assigns)
    if (!failure && !closed && (framed.after.length > 0 || framed.releases)) {
      return this.pipeline.send({
        before: this.closing(framed),
        done: (late) => this.arrive(leg, late && { ...late, reached: true }, true)
      })
    }
    const inOurs = failed !== undefined && (transaction === "none" || failed === CHECK_CONSTRAINTS || !!failed.cleans)
    this.oursIsOpen = framed.wraps === true || inOurs || (!failure && framed.releases === true)
    if (failed?.cleans) this.cleaner?.failed(failure!.error)
    const finish = (): void => trip.done(failed?.cleans ? undefined : failure?.error, failed === undefined)
    const slipped = shared && this.pipeline.status === "I" && !(!failure && framed.releases)
    this.pinned &&= !slipped
    this.lostSession = slipped && carried
    if (slipped || (failure && this.oursIsOpen)) this.recover(shared, finish)
    else finish()
  }

  /** A pooler keeps the session for a client that has another packet on its way, even if the first one fails. */
  private sendWithParting({ trip }: Leg, packet: Omit<Packet, "done">): void {
    const { pipeline, carried } = this
    let failure: Failure | undefined
    const first = (result: Failure | undefined): void => {
      failure = result
      if (result?.step?.assigns) explainFailure(result.error, result.step.assigns)
      this.oursIsOpen = pipeline.status === "I" || result?.step !== undefined
    }
    const second = (late: Failure | undefined): void => {
      if (failure?.step?.cleans) {
        this.carried = carried
        return this.retry(trip, failure)
      }
      if (failure?.step) return this.recover(true, () => trip.done(failure!.error, false))
      // In a transaction of the borrower's that has failed, the parting fails too, and is not yet needed.
      if (late && this.oursIsOpen) this.cleaner!.failed(late.error)
      trip.done(failure?.error, failure?.step === undefined)
    }
    pipeline.sendBoth({ ...packet, done: first }, { before: this.parting(), done: second })
  }

  /** Sends the statement by itself, once the steps before it have succeeded. A COPY stream then has the socket to itself. */
  private sendApart(leg: Leg, before: ReadonlyArray<Step>, passenger: Passenger = WRITES_ITSELF): void {
    const { trip, framed } = leg
    // Between the two packets a pooler would give the session away, unless a transaction is open.
    const holds = leg.shared && leg.transaction === "none" && !framed.wraps && passenger !== WRITES_ITSELF
    const start = (failure?: Failure): void => {
      if (failure?.step?.cleans) return this.retry(trip, failure)
      if (failure) return this.arrive(leg, failure, true)
      this.oursIsOpen = false
      const packet = holds ? afterCommit(passenger) : { before: [], passenger }
      if (framed.partsBehind) return this.sendWithParting(leg, packet)
      this.pipeline.send({ ...packet, done: (failure) => this.arrive(leg, failure, false) })
      trip.start?.()
    }
    if (holds) this.pipeline.sendSteps([...before, BEGIN], start)
    else if (before.length === 0 && this.pipeline.idle) start()
    else this.pipeline.sendSteps(before, start)
  }

  /** The cleaning failed, so the statement was skipped. */
  private retry(trip: Trip, { error }: Failure): void {
    this.oursIsOpen = true
    if (this.carried || !this.cleaner?.failed(error)) this.kill(cleaningFailed(error))
    else if (this.events.cancelling && trip.messages) trip.done(error, false)
    else this.send(trip)
  }

  /** After a failure: ends our own transaction, and does what the skipped steps would have done for a pooler. */
  private recover(shared: boolean, done: () => void): void {
    const before = [...(this.pipeline.status === "I" ? [] : [END_OURS]), ...(shared ? this.parting() : [])]
    if (before.length === 0) return done()
    const finish = (failure: Failure | undefined): void => {
      this.oursIsOpen = true
      if (failure) this.cleaner?.failed(failure.error)
      done()
    }
    this.pipeline.send({ before, done: finish })
  }

  /** The steps that give a statement a session with nothing in it but its own loan's doing. */
  private clearing(isStrangers: boolean, withSetUp: boolean): Array<Step> {
    const { cleaner } = this
    const steps = cleaner && (cleaner.owed || isStrangers) ? cleaner.steps(this.#link, withSetUp) : []
    if (this.oursIsOpen && this.pipeline.status !== "I" && this.isSettled) steps.unshift(END_OURS)
    return steps
  }

  private closing({ after, releases }: Frame): ReadonlyArray<Step> {
    return releases ? [...after, ...this.parting()] : after
  }

  /** What follows a transaction behind a pooler. */
  private parting(): ReadonlyArray<Step> {
    this.carried = this.pinned
    if (this.pinned) this.pinTimer ??= setInterval(() => this.renewPin(), PIN_LIFETIME).unref()
    return this.pinned ? PIN : this.cleaner!.steps("shared", false)
  }

  /** Decides whether the loan keeps its session. False for a statement of ours that any session can answer. */
  private needsSession(statement: Statement, traits: Traits): boolean {
    const { settingUp } = this.events
    if (traits.verb === "listen" && !settingUp) {
      const advice = "LISTEN hears nothing through a transaction pooler. Connect directly for it."
      this.context.warnOnce("listen", () => advice)
    } else if (statement.last) {
      this.pinned = false
    } else {
      this.pinned ||= statement.pins === true || (!statement.internal && (settingUp || !traits.plain))
    }
    return this.pinned || !statement.internal
  }

  /** The step that asks whether a query wrote. Of any other statement that can write, it is assumed. */
  private writeCheck(statement: Statement, traits: Traits): Step | undefined {
    const { internal, readOnly, last } = statement
    // A routine may catch the refusal of a write in a packet. So a read has to show first that it does not write.
    const queryStats = last && this.cleaner?.settings ? this.context.queryStatsOf(traits) : undefined
    const onWrite = statement.onWrite ?? (queryStats?.unproven ? queryStats.wrote : undefined)
    if (!(this.context.watchesWrites || onWrite) || internal || readOnly) return undefined
    const wrote = (): void => {
      this.events.wrote()
      onWrite?.()
    }
    if (this.tellsWrites && (traits.isQuery || traits.verb === "fetch"))
      return { bytes: ASK_IF_WRITTEN.bytes, count: 1, onRow: ([id]) => id === null || wrote() }
    if (!traits.single || !neverWrites.has(traits.verb) || (traits.verb === "commit" && !traits.commits)) wrote()
    return undefined
  }
}
