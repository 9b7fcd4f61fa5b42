import { AsyncResource } from "node:async_hooks"
import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import type { Traits } from "../../sqltext/classify.js"
import { readScript } from "../../sqltext/transactionControl.js"
import { markOutcome } from "../outcomeMarks.js"
import type { Session } from "../Session.js"
import type { CommitCheck, Done, Link, RawCall, Statement, Terms, TextRow, Wire } from "../Wire.js"
import type { Sandbox } from "./Sandbox.js"
import { SandboxLoan } from "./SandboxLoan.js"
import type { Waiter } from "./Turns.js"

const endsConnection = new Set(["end", "destroy", "close"])
const rollsEverythingBack = new Set(["changeUser", "reset"])

const cannotRun = (why: string): Error => markOutcome(new Error(`This cannot run in a sandbox: ${why}.`), "not-stored")

const onlyForRealWires = (): never => {
  throw new Error("A loan in a sandbox has no connection of its own.")
}

/** What one loan in a sandbox has for a connection. It passes statements on to the real one, each in its turn. */
export class SandboxWire implements Wire {
  readonly dirty = false
  readonly cleaning = false
  readonly present: Wire["present"]
  declare readonly beginLater?: (terms: Terms) => void
  declare readonly commitCheck?: () => CommitCheck | undefined
  readonly connect = onlyForRealWires
  readonly readState = onlyForRealWires
  readonly adopt = onlyForRealWires
  readonly clean = onlyForRealWires
  readonly imitator = onlyForRealWires
  private readonly real: Wire
  private readonly loan: SandboxLoan
  /** Takes the statement that waits for its turn out of the queue, unless it is past that. */
  private withdraw: ((error: Error) => void) | undefined = undefined
  private isOver = false

  constructor(
    private readonly sandbox: Sandbox,
    private readonly session: Session
  ) {
    const real = (this.real = sandbox.real.wire)
    const loan = (this.loan = new SandboxLoan(sandbox))
    this.present = real.present
    if (real.beginLater) this.beginLater = ({ readOnly }) => loan.begin(readOnly)
    // As outside, nothing is known of a transaction that has not written.
    const status: CommitCheck = () => (loan.hasCommitted ? "committed" : "aborted")
    if (real.commitCheck) this.commitCheck = () => (loan.transaction?.hasWritten ? status : undefined)
  }

  send(statement: Statement, traits: Traits, done: Done<unknown>): void {
    const { sandbox, session, loan } = this
    const { dialect } = session.context
    const refuse = (error: unknown): void => {
      session.noteError(error)
      // It does nothing to a call that the driver has answered.
      statement.raw?.refuse(error)
    }
    const fail = (error: unknown): void => {
      refuse(error)
      process.nextTick(done, error)
    }
    const script = readScript(statement.text, traits, dialect.syntax)
    if (typeof script === "string") return fail(cannotRun(script))
    const isStopped = (): Error | undefined =>
      session.cancelling || session.failure ? dialect.imitateError("cancelled") : undefined
    const finish: Done<unknown> = (error, result) => {
      if (error) refuse(error)
      done(error, result)
    }
    const run = (): Promise<void> => this.inTurn(() => loan.run(statement, traits, script, isStopped), finish)
    const waiter: Waiter = {
      transaction: loan.transaction,
      kind: script.body === "" && !loan.transaction?.savepoint ? "begin" : "statement",
      start: AsyncResource.bind(() => void run()),
      refuse: (why) => fail(cannotRun(why))
    }
    this.withdraw = (error) => {
      if (sandbox.turns.leave(waiter)) fail(error)
    }
    if (sandbox.refusal) fail(new Error(sandbox.refusal))
    else sandbox.turns.join(waiter)
  }

  /** `done` is called before the next turn begins, so that a loan which ends with it is gone by then. */
  private async inTurn(work: () => Promise<unknown>, done: Done<unknown>): Promise<void> {
    const { sandbox } = this
    sandbox.current = this.session
    const [error, result] = await (sandbox.refusal ? Promise.reject(new Error(sandbox.refusal)) : work()).then(
      (result) => [undefined, result],
      (error: unknown) => [error]
    )
    sandbox.current = undefined
    try {
      done(error, result)
    } finally {
      sandbox.turns.endTurn()
    }
  }

  private get hasTurn(): boolean {
    return this.sandbox.current === this.session
  }

  call(method: string, args: Array<unknown>, guard: EventEmitter): unknown {
    if (rollsEverythingBack.has(method)) throw cannotRun(`${method} would roll back its transaction`)
    if (method === "getTransactionStatus") return this.hasFailed ? "E" : this.loan.transaction ? "T" : "I"
    if (!endsConnection.has(method)) return this.real.call(method, args, guard, this.session)
    this.session.kill("the borrower ended the connection", true)
    const callback = args.find((arg) => typeof arg === "function")
    return callback ? process.nextTick(callback) : Promise.resolve()
  }

  interrupt(): void {
    if (this.hasTurn) this.sandbox.real.interruptRunning()
    else this.withdraw?.(this.session.context.dialect.imitateError("cancelled"))
  }

  timeOut(raw: RawCall, isRunning: boolean): void {
    this.real.timeOut?.(raw, isRunning && this.sandbox.real.running?.raw === raw)
  }

  /** Rolls back what the loan has left open, in a turn of its own. */
  endLoan(): boolean {
    const { sandbox, session, loan } = this
    if (this.isOver) return true
    this.isOver = true
    if (session.fate !== "reuse") sandbox.real.closeAfterLoan()
    const forget = (): void => sandbox.forget(session, loan)
    if (sandbox.refusal || (!loan.transaction && !this.hasTurn)) return (forget(), true)
    sandbox.turns.join({
      get transaction() {
        return loan.transaction
      },
      kind: "clean-up",
      // If it fails, the sandbox has failed, and its end says why.
      start: () => void this.inTurn(() => loan.end("rollback"), forget),
      refuse: forget
    })
    return true
  }

  destroy(): void {
    // Nothing but the end of the connection stops a cursor or COPY that waits for its user.
    if (this.paused) this.sandbox.real.kill("a cursor or stream was left open", true)
    else this.interrupt()
    this.endLoan()
  }

  end(): void {
    this.endLoan()
  }

  cleanInBackground(): void {}

  textRows(result: unknown): ReadonlyArray<TextRow> {
    return this.real.textRows(result)
  }

  onRead(field: string | symbol): void {
    this.real.onRead?.(field)
  }

  get transaction(): "none" | "open" {
    return this.loan.transaction ? "open" : "none"
  }

  get hasFailed(): boolean {
    return (this.loan.transaction?.state ?? "open") !== "open"
  }

  get paused(): boolean {
    return this.hasTurn && this.real.paused
  }

  get client(): EventEmitter {
    return this.real.client
  }

  get socket(): Socket {
    return this.real.socket
  }

  get sessionId(): string {
    return this.real.sessionId
  }

  get link(): Link {
    return this.real.link
  }

  get progress(): number {
    return this.real.progress
  }
}
