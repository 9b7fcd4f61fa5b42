import pg from "pg"
import type { Imitator, Passage, Send } from "../../session/sandbox/Imitator.js"
import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Script } from "../../sqltext/transactionControl.js"
import { toParameter } from "../compat/internals.js"
import { rolledBack, serverError } from "../errors.js"
import { type Step, step } from "../protocol/Request.js"
import type { Cleaner } from "../reset/Cleaner.js"
import type { StatementPlanner } from "../statements/StatementPlanner.js"
import type { Imitated } from "./imitate.js"

/** A COMMIT has to run a held cursor's query, and this one fails. So the server refuses a COMMIT that nobody has seen coming. */
const FORBID_COMMIT = `DECLARE effect_connection_pool_sandbox CURSOR WITH HOLD FOR
  SELECT ('a sandbox is never committed ' || pg_catalog.random())::int`
/** These would measure the sandbox's transaction rather than a loan's, and end the connection. The second is from version 17. */
const NO_TRANSACTION_TIMEOUTS = step(`SELECT pg_catalog.set_config(name, '0', true)
  FROM (VALUES ('idle_in_transaction_session_timeout'), ('transaction_timeout')) timeouts (name)
  WHERE pg_catalog.current_setting(name, true) <> '0'`)

/** The check lasts for the rest of the real transaction, so the constraints are then deferred again, by name. */
const CHECK_CONSTRAINTS = [
  step("SET CONSTRAINTS ALL IMMEDIATE"),
  step(`DO $$ DECLARE names text; BEGIN
    SELECT pg_catalog.string_agg(DISTINCT pg_catalog.format('%s.%I', connamespace::regnamespace, conname), ', ') INTO names
      FROM pg_catalog.pg_constraint WHERE condeferred AND pg_catalog.has_schema_privilege(connamespace, 'USAGE')
        AND NOT pg_catalog.pg_is_other_temp_schema(connamespace);
    IF names IS NOT NULL THEN EXECUTE 'SET CONSTRAINTS ' || names || ' DEFERRED'; END IF;
  END $$`)
]

const NAME = String.raw`("(?:[^"]|"")+"|[\w$]+)`
const declaresCursor = new RegExp(String.raw`^\s*declare\s+${NAME}(?![\w\s]*\bwith\s+hold\b)`, "i")
const dropsOnCommit = new RegExp(
  String.raw`^\s*create\s+(?:\w+\s+)?temp\w*\s+table\s+(?:if\s+not\s+exists\s+)?${NAME}[^]*\bon\s+commit\s+drop\b`,
  "i"
)

/** What removes the object that this statement makes, if the end of a real transaction would. */
const removalOf = (text: string): Step | undefined => {
  const [cursor, table] = [declaresCursor.exec(text)?.[1], dropsOnCommit.exec(text)?.[1]]
  const removal = cursor ? `CLOSE ${cursor}` : table && `DROP TABLE pg_temp.${table}`
  if (!removal) return undefined
  const unlessGone = "EXCEPTION WHEN invalid_cursor_name OR undefined_table OR invalid_schema_name THEN NULL"
  return step(`DO ${pg.escapeLiteral(`BEGIN EXECUTE ${pg.escapeLiteral(removal)}; ${unlessGone}; END`)}`)
}

const needsTransaction: Record<string, string> = {
  savepoint: "SAVEPOINT",
  release: "RELEASE SAVEPOINT",
  lock: "LOCK TABLE"
}

/** What a loan has done to its session. */
interface LoanState {
  /** Its statements that set something, to run again after another loan's turn. A `local` one ends with its transaction. */
  settings: Array<{ readonly step: Step; readonly isLocal: boolean }>
  /** How many of those it had before its open transaction. */
  committed: number
  /** And how many it had at each of its own savepoints, the oldest first. */
  readonly atSavepoints: Array<number>
  removals: Array<Step>
}

export class PgImitator implements Imitator {
  readonly abortsOnError = true
  readonly beginCommits = false
  readonly setsTermsOf = "open"
  private readonly loans = new WeakMap<object, LoanState>()
  /** The loan whose settings the session has. */
  private owner: object | undefined = undefined

  constructor(
    private readonly send: Send,
    private readonly runSteps: (steps: ReadonlyArray<Step>) => Promise<void>,
    private readonly planner: StatementPlanner,
    private readonly cleaner: Cleaner
  ) {}

  /** With this isolation, sandboxes that run side by side never fail each other. */
  async open(): Promise<void> {
    this.planner.beginLater({ isolation: "read committed" })
    const opening: Imitated = { text: FORBID_COMMIT, after: [NO_TRANSACTION_TIMEOUTS] }
    await this.send(opening)
  }

  async close(): Promise<undefined> {
    await this.send({ text: "ROLLBACK" })
  }

  run(...texts: ReadonlyArray<string>): Promise<void> {
    // A rollback also undoes the resets that came after the savepoint.
    if (texts[0]!.startsWith("ROLLBACK")) this.owner = undefined
    return this.runSteps(texts.map((text) => step(text)))
  }

  async enter(loan: object, others: ReadonlySet<object>, savepoint: string | undefined): Promise<void> {
    const steps: Array<Step> = []
    if (this.owner !== loan) {
      // Cursors, temporary tables and locks cannot be put back, so they stay for as long as another loan may need them.
      const isAlone = !this.loans.has(loan) && others.size === 0
      steps.push(...this.cleaner.stepsInTransaction(isAlone ? "session" : "settings"))
      if (isAlone) steps.push(step(FORBID_COMMIT))
      steps.push(...this.stateOf(loan).settings.map(({ step }) => step), NO_TRANSACTION_TIMEOUTS)
      this.planner.settings.forget()
      this.owner = loan
    }
    if (savepoint) steps.push(step(`SAVEPOINT ${savepoint}`))
    if (steps.length > 0) await this.runSteps(steps)
  }

  refusal({ raw }: Statement, traits: Traits, transaction: "none" | "open" | "aborted"): Error | undefined {
    if (transaction === "aborted" && traits.commits) return rolledBack()
    if (transaction === "aborted" && !(traits.single && /^(rollback|abort)$/.test(traits.verb)))
      return serverError("25P02", "current transaction is aborted, commands ignored until end of transaction block")
    if (raw?.streams && traits.transaction !== "same")
      return new Error("This cannot run in a sandbox: a cursor cannot begin or end a transaction there.")
    if (
      transaction === "none" &&
      traits.single &&
      traits.transaction === "open" &&
      !/^(begin|start)$/.test(traits.verb)
    )
      return serverError(
        "25P01",
        `${traits.commits ? "COMMIT" : "ROLLBACK"} AND CHAIN can only be used in transaction blocks`
      )
    const isRollbackTo = traits.verb === "rollback" && traits.transaction === "same"
    const command = traits.single && (isRollbackTo ? "ROLLBACK TO SAVEPOINT" : needsTransaction[traits.verb])
    return transaction === "none" && typeof command === "string"
      ? serverError("25P01", `${command} can only be used in transaction blocks`)
      : undefined
  }

  noSuchSavepoint(name: string): Error {
    return serverError("3B001", `savepoint "${name}" does not exist`)
  }

  async forward(loan: object, statement: Statement, traits: Traits, passage: Passage): Promise<unknown> {
    const { script, isStandalone, checksConstraints, names, releases } = passage
    const checks = checksConstraints
      ? CHECK_CONSTRAINTS.map((check) => ({ ...check, onError: passage.onViolation }))
      : []
    const after: Array<Step> = [...checks, ...(releases ? [step(`RELEASE ${releases}`)] : [])]
    if (traits.maySet || !traits.plain || statement.settings) after.push(NO_TRANSACTION_TIMEOUTS)
    if (traits.single && /^\s*close\s+all\b/i.test(statement.text)) after.push(step(FORBID_COMMIT))
    const imitated: Imitated = { ...statement, script, after, isStandalone }
    const result = await this.send(imitated)
    const state = this.stateOf(loan)
    const removal = removalOf(statement.text)
    if (removal) state.removals.push(removal)
    if (names && traits.verb === "savepoint") state.atSavepoints[names.index] = state.settings.length
    if (names && traits.verb === "rollback") state.settings.splice(state.atSavepoints[names.index]!)
    const isSetting = traits.verb === "reset" || (traits.maySet && (traits.verb === "set" || traits.mayBatch))
    if (traits.single && isSetting && !script.setsTerms && !/^\s*set\s+constraints\b/i.test(statement.text)) {
      const isLocal = /^\s*set\s+local\s/i.test(statement.text) || (traits.isQuery && !traits.onlySets)
      state.settings.push({ step: step(statement.text, statement.values?.map(toParameter)), isLocal })
    }
    if (isStandalone && (traits.maySet || traits.verb === "reset" || removal)) await this.endTransaction(loan, "commit")
    return result
  }

  answer(statement: Statement, script: Script): Promise<unknown> {
    const imitated: Imitated = { ...statement, script }
    return statement.internal ? Promise.resolve({ rows: [] }) : this.send(imitated)
  }

  async isReadOnlyByDefault(): Promise<boolean> {
    let isOn = false
    const ask = step("SHOW default_transaction_read_only")
    await this.runSteps([{ ...ask, onRow: ([value]) => void (isOn = value === "on") }])
    return isOn
  }

  mayChangeDefault(traits: Traits): boolean {
    return traits.maySet || !traits.plain
  }

  checkConstraints(): Promise<void> {
    return this.runSteps(CHECK_CONSTRAINTS)
  }

  async endTransaction(loan: object, how: "commit" | "rollback"): Promise<void> {
    const state = this.stateOf(loan)
    const kept = how === "commit" ? state.settings : state.settings.slice(0, state.committed)
    state.settings = kept.filter(({ isLocal }) => !isLocal)
    state.committed = state.settings.length
    // To release a savepoint leaves its SET LOCAL in force.
    this.owner = undefined
    if (state.removals.length > 0) await this.runSteps(state.removals.splice(0))
  }

  endsAll(): boolean {
    return false
  }

  private stateOf(loan: object): LoanState {
    return (
      this.loans.get(loan) ??
      this.loans.set(loan, { settings: [], committed: 0, atSavepoints: [], removals: [] }).get(loan)!
    )
  }
}
