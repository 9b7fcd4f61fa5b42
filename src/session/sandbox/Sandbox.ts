import { clearTimeout, setTimeout } from "node:timers"
import { describeError } from "../../diagnostics/words.js"
import { Session } from "../Session.js"
import { Job } from "../statements/StatementQueue.js"
import type { Statement, Wire } from "../Wire.js"
import type { Imitator } from "./Imitator.js"
import { SandboxWire } from "./SandboxWire.js"
import { Turns } from "./Turns.js"

/** In real time. After it the connection is closed, which rolls back too. */
const CLOSE_TIMEOUT = 3_000

export const OUTLIVED =
  "Its sandbox has ended, so this work has outlived its test. Await or interrupt it before the test ends."

/** A real connection, borrowed from the pool. */
export interface Claim<W extends Wire> {
  readonly session: Session<W>
  readonly release: () => void
}

/** One real transaction, which is never committed. Each loan inside gets a session of its own, on a `SandboxWire`. */
export class Sandbox<W extends Wire = Wire> {
  readonly real: Session<W>
  readonly imitator: Imitator
  readonly turns: Turns
  /** The loans that have run a statement and are still out. */
  readonly users = new Set<object>()
  /** The session of the loan whose turn it is. */
  current: Session | undefined = undefined
  /** Set once it takes no more statements, with the reason. */
  #refusal: string | undefined = undefined
  /** Set if it has stopped being a true imitation. */
  private failure: Error | undefined = undefined
  private readonly sessions = new Set<Session>()
  private readonly stopWatching: () => void
  private savepoints = 0
  private ending: Promise<void> | undefined = undefined

  constructor(
    private readonly claim: Claim<W>,
    private readonly test: object | undefined
  ) {
    const real = (this.real = claim.session)
    this.imitator = real.wire.imitator((statement) => this.send(statement))
    this.turns = new Turns(real.wire)
    // A loan that is watched is not reported as a leak.
    this.stopWatching = real.activity.watchLoss(() =>
      this.fail(`its connection was lost (${describeError(real.failure!.cause)})`)
    )
  }

  get refusal(): string | undefined {
    return this.#refusal
  }

  async open(): Promise<this> {
    if (this.real.context.reset === "never") this.fail('with reset: "never" it cannot undo what a loan sets')
    else await this.imitator.open().catch((error) => this.fail(`it could not begin (${describeError(error)})`))
    return this
  }

  /** A session for one loan. */
  lend(): Session<W> {
    const { real, test } = this
    const createWire = (session: Session<W>): W => new SandboxWire(this, session) as Wire as W
    const session = new Session(real.context, real.endpoint, { parent: real, test, createWire })
    this.sessions.add(session)
    return session
  }

  /** Its loan is over, and what it had left open is rolled back. */
  forget(session: Session, loan: object): void {
    this.sessions.delete(session)
    this.users.delete(loan)
  }

  nameSavepoint(): string {
    return `sandbox_${this.savepoints++}`
  }

  private send(statement: Statement): Promise<unknown> {
    return new Promise((resolve, reject) => {
      const job = new Job({ ...statement, forwarded: true, last: false }, (error, result) =>
        error ? reject(error) : resolve(result)
      )
      job.onError = (error) => this.current?.noteError(error)
      this.real.submit(job)
    })
  }

  /** From now on every statement fails, and so does the sandbox's end. Otherwise the test would go on with wrong data. */
  fail(why: string): void {
    // Its end may have to close the connection, which is no failure.
    if (this.ending && this.real.failure) return
    this.failure ??= new Error(`The sandbox cannot go on: ${why}.`)
    this.#refusal ??= this.failure.message
  }

  /** Rolls back, and gives the connection back. Rejects if the sandbox has failed. */
  end(): Promise<void> {
    this.#refusal = OUTLIVED
    return (this.ending ??= Promise.resolve().then(() => this.rollBack()))
  }

  private async rollBack(): Promise<void> {
    const { real } = this
    const lastTurn = this.turns.close(OUTLIVED)
    for (const session of this.sessions) session.kill(OUTLIVED, true)
    const deadline = setTimeout(() => real.kill("the sandbox's rollback got no answer", true), CLOSE_TIMEOUT)
    await lastTurn
    const lasting = await this.imitator.close().catch(() => (real.discard(), undefined))
    clearTimeout(deadline)
    this.stopWatching()
    this.claim.release()
    if (lasting) throw new Error(`The sandbox could not undo everything: ${lasting}.`)
    if (this.failure) throw this.failure
  }
}
