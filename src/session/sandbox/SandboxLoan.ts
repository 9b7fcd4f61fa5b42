import { describeError } from "../../diagnostics/words.js"
import type { Traits } from "../../sqltext/classify.js"
import { savepointIn, type Script } from "../../sqltext/transactionControl.js"
import type { Statement } from "../Wire.js"
import type { Passage } from "./Imitator.js"
import type { Sandbox } from "./Sandbox.js"
import { Transaction } from "./Turns.js"

const UNDOES_OTHERS =
  "a transaction was rolled back after another loan had written while it was open, and that write would be undone too. " +
  "Make the write inside the transaction or after it, or test this outside a sandbox"

const NEEDS_BEGIN =
  "This cannot run in a sandbox: SET TRANSACTION READ ONLY or READ WRITE must be followed by BEGIN there."

/** Turns one loan's transactions into savepoints. Each method runs in a turn of that loan. */
export class SandboxLoan {
  transaction: Transaction | undefined = undefined
  /** Whether its latest transaction was committed. */
  hasCommitted = false
  /** On MySQL, `SET TRANSACTION` is for the next one. */
  private isNextReadOnly: boolean | undefined = undefined
  private isReadOnlyByDefault = false
  /** `stale` when the server must be asked about that again. */
  private settings: "untouched" | "known" | "stale" = "untouched"

  constructor(private readonly sandbox: Sandbox) {}

  begin(readOnly: boolean | undefined): void {
    this.transaction ??= new Transaction(readOnly ?? this.isNextReadOnly)
    this.hasCommitted = false
    this.isNextReadOnly = undefined
  }

  /** Call it once the session has this loan's settings. */
  private async isReadOnly(): Promise<boolean> {
    const { transaction, sandbox } = this
    if (transaction?.readOnly !== undefined) return transaction.readOnly
    if (this.settings === "stale") {
      this.isReadOnlyByDefault = await this.own(sandbox.imitator.isReadOnlyByDefault())
      this.settings = "known"
    }
    if (transaction) transaction.readOnly = this.isReadOnlyByDefault
    return this.isReadOnlyByDefault
  }

  async run(
    statement: Statement,
    traits: Traits,
    script: Script,
    isStopped: () => Error | undefined
  ): Promise<unknown> {
    const { imitator } = this.sandbox
    const before = this.transaction
    // The server itself answers in a failed transaction, where it gets to see the statement.
    const isAborted = before?.state === "undone" || (before?.state === "failed" && script.body === "")
    const state = !before ? "none" : isAborted ? "aborted" : "open"
    const refusal = imitator.refusal(statement, traits, state)
    // Whether another statement would use it up depends on the tables that it opens. A stream of ours ends its loan.
    if (this.isNextReadOnly !== undefined && (script.body !== "" || script.chains) && !statement.onRow)
      throw new Error(NEEDS_BEGIN)
    if (script.ends) this.isNextReadOnly = undefined
    if (refusal && traits.commits) await this.end("rollback")
    if (refusal && before && traits.commits && script.chains) this.begin(undefined)
    if (refusal) throw refusal
    if (script.begins && imitator.beginCommits) await this.end("commit")
    if (script.begins) this.begin(script.readOnly)
    // On PostgreSQL, a BEGIN inside a transaction still sets its modes.
    if (script.begins) this.setReadOnly(script.readOnly)
    // Under a savepoint of the borrower's, PostgreSQL itself undoes READ ONLY at its end. MySQL refuses it in a transaction.
    const isRealSet =
      script.setsTerms && before && (imitator.setsTermsOf === "next" || (script.readOnly && before.hasOwnSavepoints))
    if (script.setsTerms && !isRealSet) this.setReadOnly(script.readOnly)
    const rest = isRealSet ? { ...script, body: undefined } : script
    const result = rest.body === "" ? undefined : await this.forward(statement, traits, rest, isStopped)
    const readOnly = isAborted ? undefined : this.transaction?.readOnly
    if (script.ends) await this.end(script.ends)
    if (script.chains) this.begin(readOnly)
    return rest.body === "" ? imitator.answer(statement, script) : result
  }

  private setReadOnly(readOnly: boolean | undefined): void {
    if (readOnly === undefined) return
    if (this.transaction) this.transaction.readOnly = readOnly
    else if (this.sandbox.imitator.setsTermsOf === "next") this.isNextReadOnly = readOnly
  }

  private async forward(
    statement: Statement,
    traits: Traits,
    script: Script,
    isStopped: () => Error | undefined
  ): Promise<unknown> {
    const { sandbox, transaction } = this
    const { imitator, turns, real } = sandbox
    const names = this.savepointNamedBy(statement, traits)
    await this.makeRoom()
    const needsSavepoint = transaction ? !transaction.savepoint : imitator.abortsOnError
    const savepoint = needsSavepoint ? sandbox.nameSavepoint() : undefined
    sandbox.users.delete(this)
    if (transaction?.state !== "failed") await this.own(imitator.enter(this, sandbox.users, savepoint))
    sandbox.users.add(this)
    if (transaction && savepoint) turns.stack.push(Object.assign(transaction, { savepoint }))
    const readOnly = (await this.isReadOnly()) || statement.readOnly === true
    if (imitator.mayChangeDefault(traits)) this.settings = "stale"
    const stopped = isStopped() ?? (readOnly ? imitator.readOnlyRefusal?.(statement, traits) : undefined)
    if (stopped) throw stopped
    if (traits.verb === "rollback" && transaction?.undoesOthers === "savepoint") throw this.failAll(UNDOES_OTHERS)

    const isCommitted = transaction ? script.ends === "commit" : traits.mayWrite
    const isAlone = turns.stack.every((open) => open === transaction)
    let isViolated = false
    const passage = {
      script,
      isStandalone: !transaction,
      checksConstraints: isCommitted && isAlone,
      onViolation: () => void (isViolated = true),
      names,
      releases: transaction ? undefined : savepoint
    }
    if (transaction) transaction.hasWritten ||= traits.mayWrite && !readOnly
    try {
      const result = await imitator.forward(this, readOnly ? { ...statement, readOnly } : statement, traits, passage)
      if (names && names.index >= 0)
        transaction?.ownSavepoints.splice(
          names.index,
          Infinity,
          ...(traits.verb === "release" ? [] : [names.savepoint])
        )
      if (!transaction && traits.mayWrite && !readOnly) this.noteStored()
      return result
    } catch (error) {
      if (imitator.endsAll(error) || real.wire.transaction === "none")
        sandbox.fail(`the server has rolled back its transaction (${describeError(error)})`)
      else if (!transaction && real.wire.hasFailed) await this.undo(savepoint!)
      // It is the script's COMMIT that has failed, which ends the transaction.
      else if (isViolated) await this.end("rollback")
      throw error
    } finally {
      if (transaction) transaction.state = real.wire.hasFailed ? "failed" : "open"
    }
  }

  private savepointNamedBy({ text }: Statement, traits: Traits): Passage["names"] {
    const { transaction, sandbox } = this
    const savepoint = savepointIn(text, traits, sandbox.real.context.dialect.syntax)
    if (savepoint === undefined) return undefined
    const own = transaction?.ownSavepoints ?? []
    const index = traits.verb === "savepoint" ? own.length : own.lastIndexOf(savepoint)
    // In a failed transaction the server refuses a RELEASE before it looks for the name.
    const isLookedFor = transaction?.state !== "failed" || traits.verb === "rollback"
    const error = index < 0 && isLookedFor && sandbox.imitator.noSuchSavepoint?.(savepoint)
    if (!error) return { savepoint, index }
    if (transaction?.state === "open") transaction.state = "undone"
    throw error
  }

  /** The newer transactions leave the stack where they can, so that their rollback undoes nothing of this loan's. */
  private async makeRoom(): Promise<void> {
    const { imitator, turns } = this.sandbox
    for (let top = turns.stack.at(-1); top && top !== this.transaction; top = turns.stack.at(-1)) {
      if (top.state === "failed" && !top.canStepAside) {
        if (top.undoesOthers === "savepoint" || !top.hasOwnSavepoints) throw this.failAll(UNDOES_OTHERS)
        // Its borrower can only roll back, at least this far.
        await this.own(imitator.run(`ROLLBACK TO SAVEPOINT "${top.ownSavepoints.at(-1)!.replaceAll('"', '""')}"`))
        top.state = "undone"
      }
      if (!top.canStepAside) return
      if (top.state === "open") await this.own(imitator.run(`RELEASE SAVEPOINT ${top.savepoint}`))
      else await this.undo(top.savepoint!)
      Object.assign(turns.stack.pop()!, { savepoint: undefined, state: top.state === "open" ? "open" : "undone" })
    }
  }

  async end(how: "commit" | "rollback"): Promise<void> {
    const { transaction, sandbox } = this
    const { imitator, turns } = sandbox
    if (!transaction) return
    if (transaction.savepoint) await this.makeRoom()
    const { savepoint, undoesOthers, hasWritten } = transaction
    if (savepoint && how === "commit" && turns.stack.length === 1) {
      await imitator.checkConstraints().catch(async (error) => {
        await this.end("rollback")
        throw error
      })
    }
    this.transaction = undefined
    if (savepoint) turns.stack.pop()
    if (savepoint && how === "rollback" && undoesOthers !== "never") throw this.failAll(UNDOES_OTHERS)
    if (savepoint)
      await (how === "commit" ? this.own(imitator.run(`RELEASE SAVEPOINT ${savepoint}`)) : this.undo(savepoint))
    if (how === "commit" && hasWritten) this.noteStored()
    this.hasCommitted = how === "commit"
    if (this.settings === "known") this.settings = "stale"
    await this.own(imitator.endTransaction(this, how))
  }

  /** Outside a sandbox this write would now last, whatever becomes of the open transactions. */
  private noteStored(): void {
    for (const open of this.sandbox.turns.stack) open.undoesOthers = open.hasOwnSavepoints ? "savepoint" : "whole"
  }

  private undo(savepoint: string): Promise<void> {
    return this.own(this.sandbox.imitator.run(`ROLLBACK TO SAVEPOINT ${savepoint}`, `RELEASE SAVEPOINT ${savepoint}`))
  }

  /** After one of the sandbox's own statements has failed, nobody knows what state its transaction is in. */
  private own<A>(work: Promise<A>): Promise<A> {
    return work.catch((error) =>
      Promise.reject(this.failAll(`one of its own statements failed (${describeError(error)})`))
    )
  }

  private failAll(why: string): Error {
    this.sandbox.fail(why)
    return new Error(this.sandbox.refusal)
  }
}
