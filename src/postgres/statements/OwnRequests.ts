import { cleaningFailed, type Link } from "../../session/Wire.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import type { Request, Step } from "../protocol/Request.js"
import type { Cleaner, Occasion } from "../reset/Cleaner.js"
import { BEGIN, COMMIT, ROLLBACK } from "./frame.js"
import { isHeld, PIN, SessionPin } from "./SessionPin.js"

const END_OUR_TRANSACTION: Step = { ...ROLLBACK, cleans: true }

/** Sends what is no borrower's statement: cleanings, rollbacks, batches and proofs. */
export class OwnRequests {
  readonly pin = new SessionPin(() => this.renewPin())
  /** Whose the open transaction is, whenever the server says that there is one. The planner sets it after a statement. */
  transactionOwner: "borrower" | "pool" = "borrower"
  #cleaner: Cleaner | undefined = undefined
  #link: Link = "proxied"
  /** A round of a proof is in flight. A borrower's statement may follow it, with a cleaning of its own. */
  #isProving = false

  constructor(
    private readonly pipeline: Pipeline,
    readonly kill: (error: Error) => void
  ) {}

  use(link: Link, cleaner: Cleaner | undefined): void {
    this.#link = link
    this.#cleaner = cleaner
  }

  get isProving(): boolean {
    return this.#isProving
  }

  get link(): Link {
    return this.#link
  }

  /** None with `reset: "never"`. */
  get cleaner(): Cleaner | undefined {
    return this.#cleaner
  }

  /** Rolls back and cleans, in a request of its own. */
  clean(done: (error?: Error) => void): void {
    // A pooler's session goes to another client afterwards, who must not get what our set-up has left.
    const steps = this.cleaningSteps(false, this.#link === "pooled" ? "hand-back" : "before-statement")
    if (steps.length === 0) return done()
    this.send(steps, (failure) => {
      if (!failure) return done()
      if (!this.#cleaner?.failed(failure.error)) return done(cleaningFailed(failure.error))
      // A statement that is already on its way has a cleaning of its own.
      if (this.pipeline.idle) this.clean(done)
    })
  }

  /** The steps that give a statement a session with nothing in it but its own loan's doing. */
  cleaningSteps(pooled: boolean, occasion: Occasion): Array<Step> {
    const { cleaner, pipeline } = this
    // With no transaction open, a pooler picks a session that another client may have used.
    const isNewSession = pooled && pipeline.status === "I"
    const steps = cleaner && (cleaner.owed || isNewSession || this.isProving) ? cleaner.steps(this.#link, occasion) : []
    if (this.transactionOwner === "pool" && pipeline.status !== "I" && pipeline.isStatusKnown)
      steps.unshift(END_OUR_TRANSACTION)
    return steps
  }

  /** After a failure: ends the pool's own transaction, and does what the skipped steps would have done for a pooler. */
  recover(pooled: boolean, done: () => void): void {
    const steps = [
      ...(this.pipeline.status === "I" ? [] : [END_OUR_TRANSACTION]),
      ...(pooled ? this.handBackSteps() : [])
    ]
    if (steps.length === 0) return done()
    this.send(steps, (failure) => {
      if (failure) this.#cleaner?.failed(failure.error)
      done()
    })
  }

  /** Sends a request that has nothing of the borrower's transaction in it. */
  send(steps: ReadonlyArray<Step>, done: Request["done"]): void {
    this.pipeline.sendSteps(steps, (failure) => {
      this.transactionOwner = "pool"
      done(failure)
    })
  }

  /** What follows a transaction: the session is cleaned for the pooler's next client, or else pinned. */
  handBackSteps(): ReadonlyArray<Step> {
    return this.pin.takeIfWanted() ? PIN : this.#cleaner!.steps("pooled", "hand-back")
  }

  // Batches and proofs.

  /** The server runs a request even if the one before it has failed, so none may follow a cleaning in the same write. */
  get takesSeveralRequests(): boolean {
    return this.#link === "direct" && !this.#cleaner!.owed && !this.isProving
  }

  /** Each request has reads and their guard. */
  sendReads(requests: ReadonlyArray<Request>): void {
    if (this.takesSeveralRequests) return this.pipeline.send(...requests)
    const [{ before: reads, done }] = requests as [Request]
    const pooled = this.#link === "pooled"
    const cleaning = this.cleaningSteps(pooled, "before-begin")
    const steps = pooled ? [...cleaning, BEGIN, ...reads, COMMIT, ...this.handBackSteps()] : [...cleaning, ...reads]
    this.send(steps, (failure) => {
      if (this.#link === "proxied") this.distrustSession()
      if (!failure) return done(undefined)
      if (failure.step?.cleans && !this.#cleaner!.failed(failure.error)) this.kill(cleaningFailed(failure.error))
      else this.recover(pooled, () => done(failure))
    })
  }

  /** Something has run whose guard did not pass. */
  distrustSession(): void {
    if (this.#link !== "pooled") this.#cleaner!.owe()
  }

  /** Sends one round of a proof, which begins a transaction. A second request in the same write ends that, even after an error. */
  sendRound(steps: ReadonlyArray<Step>, done: (succeeded: boolean) => void): void {
    const [cleaner, pooled] = [this.#cleaner!, this.#link === "pooled"]
    let succeeded = false
    const asked: Request["done"] = (failure) => {
      this.transactionOwner = "pool"
      succeeded = !failure
      if (failure?.step?.cleans) cleaner.failed(failure.error)
    }
    const ended: Request["done"] = (failure) => {
      this.#isProving = false
      if (failure) cleaner.failed(failure.error)
      // To plan a statement, the server may have run one of the user's functions.
      this.distrustSession()
      done(succeeded)
    }
    const before = [...this.cleaningSteps(pooled, "before-begin"), ...steps]
    const ending = [END_OUR_TRANSACTION, ...(pooled ? cleaner.steps("pooled", "hand-back") : [])]
    this.#isProving = true
    this.pipeline.send({ before, done: asked }, { before: ending, done: ended })
  }

  private renewPin(): void {
    const { pipeline } = this
    if (!isHeld(this.pin.state) || this.transactionOwner !== "pool" || !pipeline.idle || pipeline.status !== "T") return
    pipeline.send({ before: [END_OUR_TRANSACTION, ...PIN], keepsStatus: true, done: () => {} })
  }
}
