import { randomUUID } from "node:crypto"
import { property } from "../../diagnostics/words.js"
import type { Imitator, Passage, Send } from "../../session/sandbox/Imitator.js"
import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { split } from "../../sqltext/split.js"
import type { MysqlResult } from "../compat/results.js"
import { serverError } from "../errors.js"
import { changesData } from "../reset/repeats.js"
import { variablesIn } from "./variablesIn.js"

const NOT_ROLLED_BACK = "1196"
/** A deadlock, and MariaDB's conflict under snapshot isolation. */
const rollsBackAll = new Set<unknown>([1213, 1020])
const LAST_INSERT_ID = "@@SESSION.last_insert_id"
const NAME = "((?:`[^`]+`|[\\w$.\\u0080-\\uffff])+)"
const startsWith = (pattern: string): RegExp => new RegExp(`^\\s*${pattern.replaceAll(" ", "\\s+")}`, "i")
const createsTemporary = startsWith(`create (?:or replace )?temporary table (?:if not exists )?${NAME}`)
/** For what outlasts a statement in the session, how to remove it. */
const removals: ReadonlyArray<readonly [RegExp, (name: string) => string]> = [
  [createsTemporary, (name) => `DROP TEMPORARY TABLE IF EXISTS ${name}`],
  [startsWith(`prepare ${NAME}`), (name) => `DEALLOCATE PREPARE ${name}`],
  [startsWith(`handler ${NAME} open\\s*$`), (name) => `HANDLER ${name} CLOSE`]
]
const savepointCommands: Record<string, string> = {
  savepoint: "SAVEPOINT",
  release: "RELEASE SAVEPOINT",
  rollback: "ROLLBACK TO"
}

const changesSession =
  /^\s*(use\s|set\s+role\s|set\s[^;]*\bcompletion_type\b|set\s[^;]*\bautocommit`?\s*:?=\s*(?!\s|1\b|on\b|true\b))/i

/** Unlike every other `@@name`, these two are not the session's, but the next transaction's. */
const setsNextTransaction = /^\s*set\s[^;]*@@(transaction|tx)_(read_only|isolation)\s*:?=/i

const refusals = new Map<unknown, string>([
  [
    1399,
    "on MySQL, DDL, LOCK TABLES and a procedure's own transaction would commit it. Run it before the sandbox begins"
  ],
  [4091, "on MySQL, a temporary table there needs GRANT SESSION_VARIABLES_ADMIN"]
])

/** The server refuses these inside an XA transaction, with messages that would mean nothing to a test's author. */
export const explainInSandbox = (error: unknown): void => {
  const why = refusals.get(property(error, "errno"))
  if (!(error instanceof Error) || !why) return
  const message = `This cannot run in a sandbox: ${why}`
  error.stack = error.stack?.replace(error.message, message) ?? message
  Object.assign(error, { message, sqlMessage: message })
}

/** Where a variable's value is kept for a loan. Those of loan 0 are the ones that the session had at first. */
const copyOf = (loan: number, variable: number): string => `@effect_connection_pool_${loan}_${variable}`

export class MysqlImitator implements Imitator {
  readonly abortsOnError = false
  readonly beginCommits = true
  readonly setsTermsOf = "next"
  private readonly xid = `'effect-connection-pool ${randomUUID()}'`
  /** The variables that loans have set. A reset would roll back, so each is put back by itself. */
  private readonly variables = [LAST_INSERT_ID]
  /** For each loan, its number, how many transactions it has ended, and the indexes of its variables. */
  private readonly loans = new WeakMap<
    object,
    { readonly id: number; transactions: number; readonly variables: Set<number> }
  >()
  private loanCount = 0
  /** The loan whose variables the session has. */
  private owner: object | undefined = undefined
  /** These drop the temporary tables of earlier loans, and release their locks. */
  private readonly removals = new Set<string>()
  private hasTemporaryTables = false

  constructor(private readonly send: Send<MysqlResult>) {}

  /** READ COMMITTED takes no gap locks, on which sandboxes side by side would wait for each other. */
  async open(): Promise<void> {
    // Not as a statement of the pool's own, so that the session is cleaned afterwards.
    await this.send({ text: `SET ${copyOf(0, 0)} = 0` })
    // It takes a privilege, and only temporary tables need it.
    await this.run("/*!80029 SET SESSION xa_detach_on_prepare = OFF */").catch(() => {})
    await this.run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", `XA START ${this.xid}`)
  }

  async close(): Promise<string | undefined> {
    await this.run(`XA END ${this.xid}`)
    const { result } = await this.send({ text: `XA ROLLBACK ${this.xid}`, internal: true })
    // MariaDB gives the same warning for a temporary table.
    if (!property(result, "warningStatus") || this.hasTemporaryTables) return undefined
    const warnings = (await this.send({ text: "SHOW WARNINGS", internal: true })).result as Array<Array<string>>
    return warnings.some(([, code]) => code === NOT_ROLLED_BACK)
      ? "a table that was changed has an engine without transactions, such as MyISAM"
      : undefined
  }

  async run(...texts: ReadonlyArray<string>): Promise<void> {
    for (const text of texts) await this.send({ text, internal: true })
  }

  async enter(loan: object, others: ReadonlySet<object>, savepoint: string | undefined): Promise<void> {
    const isNew = !this.loans.has(loan)
    if (isNew) this.loans.set(loan, { id: ++this.loanCount, transactions: 0, variables: new Set() })
    if (isNew && others.size === 0) {
      // Its loan may have removed it already.
      for (const removal of this.removals) await this.run(removal).catch(() => {})
      this.removals.clear()
    }
    if (this.owner !== loan) await this.swapVariables(loan, others)
    if (savepoint) await this.run(`SAVEPOINT ${savepoint}`)
  }

  private async swapVariables(loan: object, others: ReadonlySet<object>): Promise<void> {
    const { owner, variables } = this
    const [from, to] = [owner && this.loans.get(owner), this.loans.get(loan)!]
    const leaving = [...(from?.variables ?? [])]
    const kept = from && others.has(owner!) ? leaving.map((at) => `${copyOf(from.id, at)} = ${variables[at]}`) : []
    // To put back a value of `timestamp` would stop the clock.
    const original = (at: number): string => (variables[at] === "@@SESSION.timestamp" ? "DEFAULT" : copyOf(0, at))
    const restored = [...new Set([...leaving, ...to.variables])].map(
      (at) => `${variables[at]} = ${to.variables.has(at) ? copyOf(to.id, at) : original(at)}`
    )
    await this.run(...[kept, restored].filter(({ length }) => length > 0).map((list) => `SET ${list.join(", ")}`))
    this.owner = loan
  }

  refusal({ text }: Statement): Error | undefined {
    if (setsNextTransaction.test(text))
      return new Error("This cannot run in a sandbox: write SET TRANSACTION there, in place of SET @@transaction_….")
    if (changesSession.test(text))
      return new Error(
        "This cannot run in a sandbox: USE, SET ROLE, completion_type and turning autocommit off cannot be imitated there."
      )
    return undefined
  }

  readOnlyRefusal({ text }: Statement, traits: Traits): Error | undefined {
    const writes =
      changesData.has(traits.verb) || (traits.isQuery && /\bfor\s+update\b/i.test(text) && !traits.mayBatch)
    if (!writes) return undefined
    const message = "Cannot execute statement in a READ ONLY transaction"
    return serverError("ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION", 1792, "25006", message)
  }

  async forward(loan: object, statement: Statement, traits: Traits, passage: Passage): Promise<unknown> {
    const command = passage.names && savepointCommands[traits.verb]
    if (command) return this.onSavepoint(loan, statement, command, passage)
    const own = this.loans.get(loan)!.variables
    if (traits.mayWrite) own.add(0)
    for (const name of traits.plain ? [] : variablesIn(statement.text)) {
      const known = this.variables.indexOf(name)
      // If there is no such variable, the statement itself is about to say so.
      const saving = known < 0 && this.run(`SET ${copyOf(0, this.variables.length)} = ${name}`)
      const at = saving
        ? await saving.then(
            () => this.variables.push(name) - 1,
            () => -1
          )
        : known
      if (at >= 0) own.add(at)
    }
    if (traits.takesLock) this.removals.add("DO RELEASE_ALL_LOCKS()")
    for (const { text } of traits.plain ? [] : (split(statement.text, "mysql") ?? [statement])) {
      for (const [pattern, removal] of removals) {
        const name = pattern.exec(text)?.[1]
        if (name) this.removals.add(removal(name))
      }
      this.hasTemporaryTables ||= createsTemporary.test(text)
    }
    return this.send(statement)
  }

  /** A savepoint replaces any older one of its name, so each transaction gets names of its own. */
  private onSavepoint(
    loan: object,
    statement: Statement,
    command: string,
    { names, isStandalone }: Passage
  ): Promise<unknown> {
    const { id, transactions } = this.loans.get(loan)!
    const own = `${command} \`${names!.savepoint}_${id}_${transactions}\``
    return this.answerWith(statement, isStandalone && command === "SAVEPOINT" ? "DO 0" : own)
  }

  /** Any statement without rows gives the same result as BEGIN and COMMIT do. */
  answer(statement: Statement): Promise<unknown> {
    return this.answerWith(statement, "DO 0")
  }

  private async answerWith({ raw }: Statement, text: string): Promise<unknown> {
    const answer = await this.send({ text, internal: true })
    raw?.answer!(answer.result)
    return answer
  }

  async isReadOnlyByDefault(): Promise<boolean> {
    const text = "SHOW SESSION VARIABLES WHERE Variable_name IN ('transaction_read_only', 'tx_read_only')"
    const rows = (await this.send({ text, internal: true })).result as Array<Array<string>>
    return rows[0]?.[1] === "ON"
  }

  /** A question would change ROW_COUNT() and the warnings, so it is asked only after these. */
  mayChangeDefault(traits: Traits): boolean {
    return traits.maySet || traits.verb === "execute"
  }

  async checkConstraints(): Promise<void> {}

  async endTransaction(loan: object): Promise<void> {
    const known = this.loans.get(loan)
    if (known) known.transactions++
  }

  endsAll(error: unknown): boolean {
    return rollsBackAll.has(property(error, "errno"))
  }
}
