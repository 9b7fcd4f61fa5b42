import { cleaningFailed, type Statement, type Terms, type WireContext, type WireEvents } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { rolledBack } from "../errors.js"
import type { Entry } from "../proofs/Proofs.js"
import { simpleQuery, textOf, toExtended } from "../protocol/messages.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import type { Failure, Payload, Request, Step } from "../protocol/Request.js"
import { CHECK_CONSTRAINTS, BEGIN, fitsExtended, type Frame, frame, opening, type Situation } from "./frame.js"
import type { Outgoing } from "./Outgoing.js"
import type { OwnRequests } from "./OwnRequests.js"
import type { PreparedRead } from "./PreparedRead.js"
import type { ProvedLoan, Shortcut } from "./ProvedLoan.js"
import { isHeld, type PinState } from "./SessionPin.js"
import { SettingsApplier } from "./SettingsApplier.js"
import { TransactionId } from "./TransactionId.js"
import { WriteCheck } from "./WriteCheck.js"

const NO_STEPS: ReadonlyArray<Step> = []
const COMMIT_FIRST = "COMMIT;"

/** The prepared statement is gone, or its result has other types now. */
const isOutdated = ({ code }: Failure["error"]): boolean => code === "26000" || code === "0A000"

/** One try at sending a statement. There is another if the cleaning in front of it fails. */
interface Attempt {
  readonly outgoing: Outgoing
  readonly frame: Frame
  /** These two are as they were before it. */
  readonly situation: Situation
  readonly pin: PinState
  readonly entry: Entry | undefined
  readonly shortcut: Shortcut | undefined
}

/** Decides what is sent with each statement: the cleaning that is owed, BEGIN, settings, guards, and what a pooler needs. */
export class StatementPlanner {
  readonly writeCheck: WriteCheck
  readonly transactionId = new TransactionId()
  readonly settings = new SettingsApplier()
  /** A BEGIN that waits for the transaction's first statement. */
  private opener: Step | undefined = undefined

  constructor(
    private readonly pipeline: Pipeline,
    private readonly context: WireContext,
    private readonly events: WireEvents,
    private readonly proved: ProvedLoan,
    private readonly own: OwnRequests
  ) {
    this.writeCheck = new WriteCheck(context, events)
  }

  /** The borrower's transaction. */
  get transaction(): Situation["transaction"] {
    const { status } = this.pipeline
    if (status === "I" || this.own.transactionOwner === "pool" || this.own.cleaner?.owed)
      return this.opener ? "open" : "none"
    return status === "E" ? "failed" : "open"
  }

  beginLater(terms: Terms): void {
    this.opener = { bytes: opening(terms).bytes, count: 1, onDone: () => (this.opener = undefined) }
  }

  // A statement.

  /** As a rule it makes one request: the cleaning that is owed, then the statement, and its guard if it is proved. */
  send(outgoing: Outgoing, mayUseProof = true): void {
    const { statement, traits } = outgoing
    const { pipeline } = this
    const { cleaner } = this.own
    if (this.own.pin.state === "lost")
      return this.own.kill(new Error("the pooler took this loan's session back when a statement failed"))
    const situation = this.situationOf(outgoing)
    const refusal = statement.internal ? undefined : cleaner?.sequences.refusal(traits)
    const applying = refusal ?? this.settings.before(statement, traits, situation)
    if (applying instanceof Error) return pipeline.sync(() => outgoing.done(applying, true))
    const usual = frame(statement, traits, situation, applying?.needsTransaction)
    const framed = outgoing.after ? { ...usual, after: [...usual.after, ...outgoing.after] } : usual
    const isProvable = situation.sharesRequest && !statement.internal && !statement.forwarded && this.usesProofs
    const entry = isProvable ? this.proved.entryOf(outgoing) : undefined
    const isClean = isProvable && this.own.link === "direct" && !cleaner!.isUsed && !this.settings.isInSession
    const shortcut = isClean && mayUseProof ? this.proved.shortcut(outgoing, entry, situation) : undefined
    const attempt: Attempt = { outgoing, frame: framed, situation, pin: this.own.pin.state, entry, shortcut }

    const dropsNames = cleaner !== undefined && cleaner.dropsNames && (cleaner.owed || situation.pooled)
    const before = this.own.cleaningSteps(
      situation.pooled,
      this.opener || framed.wraps ? "before-begin" : "before-statement"
    )
    if (cleaner && !statement.internal) {
      if (before.length === 0 && this.couldReadSequences(attempt)) before.push(...cleaner.sequenceSteps())
      cleaner.note(traits, shortcut !== undefined)
    }
    if (this.opener) before.push(this.opener)
    if (applying && !applying.needsTransaction) before.push(...applying.steps)
    for (const step of framed.before) before.push(step)
    if (applying?.needsTransaction) before.push(...applying.steps)
    const askId = this.transactionId.question(statement, traits, situation)
    if (askId?.isBefore) before.push(askId.step)
    if (shortcut?.check) before.push(shortcut.check)

    // The guard of a prepared read fails if that has come to write.
    const check = shortcut?.read ? undefined : this.writeCheck.after(statement, traits, situation.sharesRequest)
    let checks = shortcut?.guards ?? NO_STEPS
    if (check) checks = [check, ...checks]
    if (askId?.isBefore === false && !shortcut?.read) checks = [askId.step, ...checks]
    const hasFollowers = checks.length > 0 || framed.after.length > 0 || framed.releases === true
    const sharesRequest = situation.sharesRequest && (before.length > 0 || hasFollowers)
    const payload = shortcut?.read?.payload ?? payloadOf(outgoing, dropsNames, sharesRequest, shortcut?.proof)
    if (!situation.sharesRequest) return this.sendApart(attempt, before, payload)
    const after = hasFollowers ? [...checks, ...this.closingSteps(framed)] : undefined
    if (framed.handsBackApart) this.sendWithHandBack(attempt, { before, payload, after })
    else pipeline.send({ before, payload, after, done: (failure) => this.finish(attempt, failure, "sent") })
  }

  get usesProofs(): boolean {
    return this.context.reset === "auto" && this.own.cleaner?.isRoutine === true && !this.events.settingUp
  }

  /**
   * What an earlier loan has drawn is forgotten before any statement that might read it, and before a transaction begins. A
   * prepared read is undone if a change of the schema has let it do so.
   */
  private couldReadSequences({ situation, shortcut }: Attempt): boolean {
    return situation.transaction === "none" ? !shortcut?.read : this.opener !== undefined
  }

  private situationOf(outgoing: Outgoing): Situation {
    const { transaction } = this
    const { cleaner, link } = this.own
    return {
      transaction,
      link,
      pooled: link === "pooled" && cleaner !== undefined && this.needsSession(outgoing.statement, outgoing.traits),
      sharesRequest: this.mayShareRequest(outgoing),
      isInteractive: outgoing.protocol === "interactive",
      hasSettings: this.settings.isInSession,
      isFresh: transaction === "none" || this.opener !== undefined,
      cleans: cleaner !== undefined
    }
  }

  /** Whether the pool's steps may be in the statement's request. */
  private mayShareRequest({ protocol, statement, traits }: Outgoing): boolean {
    const { cleaner } = this.own
    if (protocol === "interactive" || (protocol === "simple" && !fitsExtended(statement, traits))) return false
    // A router picks one server for a whole request.
    if (this.own.link === "routed") return false
    // `reset: "never"` is for servers and proxies that may take only what the plain driver sends.
    if (!cleaner) return statement.settings !== undefined
    return this.own.link === "pooled" || !(cleaner.owed && cleaner.onlyDiscards)
  }

  /** Sends the statement in a request of its own, once the steps before it have succeeded. */
  private sendApart(attempt: Attempt, before: ReadonlyArray<Step>, payload: Payload): void {
    const { outgoing, frame, situation } = attempt
    // Between the two requests a pooler would give the session away, unless a transaction is open.
    const keepsSessionBetween =
      situation.pooled && situation.transaction === "none" && !frame.wraps && !situation.isInteractive
    const start = (failure?: Failure): void => {
      if (failure) return this.finish(attempt, { ...failure, reached: false }, "sent")
      this.own.transactionOwner = "borrower"
      const request = keepsSessionBetween ? afterCommit(payload) : { before: [], payload }
      if (frame.handsBackApart) return this.sendWithHandBack(attempt, request)
      this.pipeline.send({ ...request, done: (failure) => this.finish(attempt, failure, "not-sent") })
      outgoing.onSent?.()
    }
    if (keepsSessionBetween) this.pipeline.sendSteps([...before, BEGIN], start)
    else if (before.length === 0 && this.pipeline.idle) start()
    else this.pipeline.sendSteps(before, start)
  }

  /**
   * The statement's request has been answered. On a direct connection, a statement that has succeeded goes straight to
   * `answer`. The rest is for a failed cleaning, for a transaction of the pool's own, and for poolers.
   */
  private finish(attempt: Attempt, failure: Failure | undefined, closing: "sent" | "not-sent"): void {
    const { frame, situation } = attempt
    const failed = failure?.step
    if (failure && failed?.cleans && !failure.reached) return this.retry(attempt, failure)
    // A statement that had a request to itself still needs the steps that follow it.
    if (!failure && closing === "not-sent" && (frame.after.length > 0 || frame.releases)) {
      const done = (late?: Failure): void => this.finish(attempt, late && { ...late, reached: true }, "sent")
      return this.pipeline.send({ before: this.closingSteps(frame), done })
    }
    const handedBack = !failure && frame.releases === true
    const failedInOurs = failed && (situation.transaction === "none" || failed === CHECK_CONSTRAINTS || failed.cleans)
    this.own.transactionOwner = frame.wraps || failedInOurs || handedBack ? "pool" : "borrower"
    // A cleaning that fails after the statement is not the statement's failure.
    if (failed?.cleans) this.own.cleaner?.failed(failure!.error)
    const outcome = failed?.cleans ? undefined : failure
    const lostPoolerSession = situation.pooled && this.pipeline.status === "I" && !handedBack
    if (lostPoolerSession) this.own.pin.lostPoolerSession(attempt.pin)
    if (lostPoolerSession || (failure && this.own.transactionOwner === "pool"))
      this.own.recover(situation.pooled, () => this.answer(attempt, outcome))
    else this.answer(attempt, outcome)
  }

  private answer(attempt: Attempt, failure: Failure | undefined): void {
    const { outgoing, situation, entry, shortcut } = attempt
    if (failure && shortcut?.read) return this.doubtPrepared(attempt, shortcut.read, failure)
    if (failure) return outgoing.done(failure.error, failure.step !== undefined)
    if (outgoing.traits.commits && situation.transaction === "failed") return outgoing.done(rolledBack(), true)
    // Behind a proxy a proof serves only for batches.
    const isWorthProof = this.own.link === "direct" || (entry && this.context.isBatchable(outgoing.statement))
    if (!outgoing.statement.internal) this.proved.ran(outgoing, isWorthProof ? entry : undefined)
    shortcut?.read?.release()
    outgoing.done(undefined, false)
  }

  /** A prepared read, or its guard, has failed. If the schema may be why, the statement is sent afresh, on a cleaned session. */
  private doubtPrepared({ outgoing, entry, shortcut }: Attempt, read: PreparedRead, { error, step }: Failure): void {
    const { proof, guards } = shortcut!
    const sendAfresh = (): void => {
      if (this.events.cancelling) return outgoing.done(error, true)
      this.proved.dismissGuards()
      this.own.cleaner!.owe()
      this.send(outgoing, false)
    }
    if ((step === guards[0] && error.severity !== "FATAL") || isOutdated(error)) return sendAfresh()
    if (!read.holdsError) return outgoing.done(error, step !== undefined)
    let hasPassed = false
    this.own.send(
      this.proved.askAgain(proof!.guard, entry!.scope, () => (hasPassed = true)),
      () => {
        if (!hasPassed) return sendAfresh()
        read.release()
        outgoing.done(error, false)
      }
    )
  }

  /** The cleaning failed, so the server skipped the statement. */
  private retry({ outgoing, pin }: Attempt, { error }: Failure): void {
    this.own.transactionOwner = "pool"
    this.own.pin.revertTo(pin)
    if (isHeld(pin) || !this.own.cleaner?.failed(error)) this.own.kill(cleaningFailed(error))
    else if (this.events.cancelling && outgoing.protocol !== "interactive") outgoing.done(error, true)
    else this.send(outgoing, false)
  }

  // The end of a loan.

  /** Returns false when a transaction is open or the cleaning may be slow, which must not be left to the next borrower. */
  endLoan(): boolean {
    const leftOpen = this.pipeline.isStatusKnown && this.pipeline.status !== "I"
    if (this.proved.hasDrawn) this.own.cleaner!.noteDraw()
    if (!this.proved.endLoan()) this.own.cleaner!.owe()
    // Behind a pooler, a session that is no longer ours was cleaned as it was handed back.
    this.own.cleaner?.endLoan(this.own.link === "pooled" ? leftOpen : undefined)
    this.settings.endLoan()
    this.transactionId.forget()
    this.own.pin.clear()
    this.opener = undefined
    if (leftOpen) this.own.transactionOwner = "pool"
    return !leftOpen && !this.own.cleaner?.mayBeSlow
  }

  // Behind a transaction pooler.

  /** Decides whether the loan keeps its session. False for a statement of ours that any session can answer. */
  private needsSession(statement: Statement, traits: Traits): boolean {
    const { settingUp } = this.events
    if (traits.verb === "listen" && !settingUp) {
      const advice = "LISTEN hears nothing through a transaction pooler. Connect directly for it."
      this.context.warnOnce("listen", () => advice)
    } else if (statement.last) this.own.pin.noteLastStatement()
    else if (statement.pins || (!statement.internal && (settingUp || !traits.plain))) this.own.pin.want()
    return this.own.pin.isWanted || !statement.internal
  }

  private closingSteps({ after, releases }: Frame): ReadonlyArray<Step> {
    return releases ? [...after, ...this.own.handBackSteps()] : after
  }

  /** A pooler keeps the session for a client that has another request on its way, even if the first one fails. */
  private sendWithHandBack(attempt: Attempt, request: Omit<Request, "done">): void {
    const { pipeline } = this
    let failure: Failure | undefined
    const first = (result: Failure | undefined): void => {
      failure = result
      this.own.transactionOwner = pipeline.status === "I" || result?.step ? "pool" : "borrower"
    }
    const second = (late: Failure | undefined): void => {
      if (failure?.step?.cleans) return this.retry(attempt, failure)
      if (failure?.step) return this.own.recover(true, () => this.answer(attempt, failure))
      // In a transaction of the borrower's that has failed, the second request fails too, and is not yet needed.
      if (late && this.own.transactionOwner === "pool") this.own.cleaner!.failed(late.error)
      this.answer(attempt, failure)
    }
    pipeline.send({ ...request, done: first }, { before: this.own.handBackSteps(), done: second })
  }
}

/** A simple query that shares its request with the pool's steps is sent in the extended protocol. */
const payloadOf = (
  outgoing: Outgoing,
  dropsNames: boolean,
  sharesRequest: boolean,
  proof: object | undefined
): Payload => {
  const { protocol, count } = outgoing
  const messages = outgoing.messages(dropsNames, proof)
  return protocol === "simple" && sharesRequest
    ? { protocol: "extended", messages: toExtended(messages[0]!), count: 1, receiver: outgoing }
    : { protocol, messages, count, receiver: outgoing }
}

/** Has a script begin by ending the empty transaction that has kept a pooler's session for it. */
const afterCommit = (payload: Payload): Omit<Request, "done"> => ({
  before: [{ bytes: Buffer.alloc(0), count: 1 }],
  payload: {
    ...payload,
    messages: [simpleQuery(COMMIT_FIRST + textOf(payload.messages[0]!))],
    offset: COMMIT_FIRST.length
  }
})
