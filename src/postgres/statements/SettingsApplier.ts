import {
  type Assignment,
  inOrder,
  type RequestSettings,
  SettingsRefusal
} from "../../session/settings/requestSettings.js"
import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { settingsIn } from "../../sqltext/settingsIn.js"
import { words } from "../../sqltext/tokens.js"
import { BEGIN, COMMIT, fitsTransaction, type Situation } from "./frame.js"
import { type Step, step } from "../protocol/Request.js"

/** One statement, whose parameters are each name and its value. With `notes`, each setting's old value comes before it. */
export const assigningSql = (count: number, local = true, notes = false): string => {
  const calls = Array.from({ length: count }, (_, index) => {
    const [name, value] = [`$${2 * index + 1}`, `$${2 * index + 2}`]
    const old = notes ? `pg_catalog.current_setting(${name}, true), ` : ""
    return `${old}pg_catalog.set_config(${name}, ${value}, ${local})`
  })
  return `SELECT ${calls.join(", ")}`
}

/** The steps that give one statement its settings. */
export interface Applying {
  readonly steps: ReadonlyArray<Step>
  /** They last for one transaction, so they follow whatever opens that, and there has to be one. */
  readonly needsTransaction?: boolean
}

const NONE: ReadonlyMap<string, string> = new Map()
/** The server takes `SET TRANSACTION` only before a transaction's first query, so no settings may go ahead of it. */
const setsTransaction = /^\s*set\s+(local\s+)?transaction\b/i
const takesNoSnapshot = words("lock set reset show savepoint release rollback listen unlisten notify")
const CHAIN = step("COMMIT AND CHAIN")

/** After a query, the server refuses this unless the isolation is READ COMMITTED already. There, an early snapshot does no harm. */
const ONLY_READ_COMMITTED: Step = {
  ...step("SET TRANSACTION ISOLATION LEVEL READ COMMITTED"),
  onError: (error) => {
    const where = "here without taking the transaction's snapshot ahead of this LOCK. Make the LOCK its first statement"
    error.message = refusal(where).message
  }
}

/**
 * How far a transaction has come. Settings are applied by a query, which takes the transaction's snapshot, so this decides
 * whether they can go first.
 * - `blank`: it has only begun, and perhaps set its isolation.
 * - `unread`: it has run something that takes no snapshot, such as LOCK or SET.
 * - `read`: it has its snapshot.
 */
type Stage = "blank" | "unread" | "read"

const stageAfter = (stage: Stage, { text }: Statement, traits: Traits, situation: Situation): Stage => {
  if (!traits.single || (setsTransaction.test(text) && /\bsnapshot\b/i.test(text))) return "read"
  if (traits.transaction === "open") return situation.transaction === "none" ? "blank" : "unread"
  if (stage === "read" || !takesNoSnapshot.has(traits.verb)) return "read"
  return traits.verb === "show" || setsTransaction.test(text) ? stage : "unread"
}

/**
 * Applies a request's settings for one transaction, at whose end the server itself undoes them. The server skips the
 * rest of a request after an error, so a statement runs with its settings or not at all.
 */
export class SettingsApplier {
  /** What each setting was before it was applied, for as long as that is in force. */
  private originals: Map<string, string | null> | undefined = undefined
  /** The settings that the open transaction is known to have. */
  private current: ReadonlyMap<string, string> | undefined = undefined
  /** Some settings were applied to the whole session, and so are in force until its cleaning. */
  private lasting = false
  private stage: Stage = "read"
  /** Its settings have taken the transaction's snapshot, which none of its own statements has needed yet. */
  private hasEarlySnapshot = false

  get isInSession(): boolean {
    return this.lasting
  }

  endLoan(): void {
    this.lasting = false
  }

  /** A sandbox has reset the session's settings inside the transaction. */
  forget(): void {
    this.originals = this.current = undefined
  }

  before(statement: Statement, traits: Traits, situation: Situation): Applying | Error | undefined {
    const { settings, text } = statement
    const stage = situation.isFresh ? "blank" : this.stage
    this.stage = stageAfter(stage, statement, traits, situation)
    if (situation.isFresh) this.hasEarlySnapshot = false
    if (situation.isFresh) this.current = undefined
    if (situation.isFresh && !this.lasting) this.originals = undefined
    const wanted = settings?.values ?? NONE
    const leaves = traits.single && /^(rollback|abort)$/.test(traits.verb)
    if (settings?.problem && !leaves) return new SettingsRefusal(settings.problem)
    if (statement.internal || (wanted.size === 0 && !this.originals)) return undefined
    if (situation.link === "routed")
      return refusal("behind Pgpool-II, which may send a setting and its statement to two servers")
    const contested = traits.maySet && settingsIn(text, statement.values).find((name) => wanted.has(name))
    if (contested) {
      const advice = "To change it for some statements, put those inside another withSettings."
      return new SettingsRefusal(`withSettings has set "${contested}", and would undo this statement. ${advice}`)
    }
    if (situation.transaction === "none") return this.outside(statement, traits, situation, settings)

    if (!traits.single && traits.controlsTransaction)
      return refusal("to a script that ends or marks an open transaction")
    const isInForce =
      this.current === wanted || situation.transaction === "failed" || leaves || setsTransaction.test(text)
    // Any query may reach a routine that changes them, through a view or a trigger.
    const runsNoCode = traits.single && takesNoSnapshot.has(traits.verb)
    const staysAsItIs = runsNoCode && !leaves && traits.verb !== "reset"
    if (!staysAsItIs) this.current = undefined
    const onDone = (): void => void (this.current = staysAsItIs ? wanted : undefined)
    // To apply them is a query, which fixes what the transaction sees. A LOCK is meant to come before that.
    const comesFirst = stage !== "read" && takesNoSnapshot.has(traits.verb)
    if (!isInForce && comesFirst && stage === "blank" && situation.cleans) {
      this.lasting = true
      return { steps: [this.assigning(wanted, false), { ...CHAIN, onDone }] }
    }
    const steps: Array<Step> = isInForce ? [] : [{ ...this.assigning(wanted, true), onDone }]
    this.hasEarlySnapshot ||= comesFirst && !isInForce
    if (comesFirst && traits.verb === "lock" && this.hasEarlySnapshot) steps.push(ONLY_READ_COMMITTED)
    return steps.length > 0 ? { steps } : undefined
  }

  private outside(
    statement: Statement,
    traits: Traits,
    situation: Situation,
    settings?: RequestSettings
  ): Applying | Error | undefined {
    const wanted = settings?.values ?? NONE
    if (traits.single && traits.controlsTransaction) return undefined
    if (fitsTransaction(statement, traits))
      return { steps: [this.assigning(wanted, true, false)], needsTransaction: true }
    // It may commit as it goes, as VACUUM or a procedure does.
    if (!situation.cleans) return refusal('to a statement that may commit, with reset: "never"')
    const staysOpen = traits.transaction === "open" || traits.transaction === "unknown"
    if (situation.pooled && (staysOpen || situation.isInteractive))
      return refusal("to this statement behind a pooler. Send its BEGIN apart")
    this.lasting = true
    return { steps: [BEGIN, this.assigning(wanted, false), COMMIT] }
  }

  /** Applies the wanted settings, and puts back the old values of those that an earlier statement had. */
  private assigning(wanted: ReadonlyMap<string, string>, local: boolean, notes = true): Step {
    const { originals } = this
    const role = originals?.get("role")
    const all: Array<Assignment> = inOrder(originals ? new Map([...originals, ...wanted]) : wanted)
    if (role) all.unshift(["role", role])
    const note = (row: ReadonlyArray<string | null>): void => {
      const known = (this.originals ??= new Map())
      all.forEach(([name], index) => known.has(name) || known.set(name, row[2 * index]))
    }
    const { bytes } = step(assigningSql(all.length, local, notes), all.flat())
    return { bytes, count: 1, onError: (error) => explainFailure(error, all), ...(notes && { onRow: note }) }
  }
}

const refusal = (where: string): Error =>
  new SettingsRefusal(`withSettings cannot apply ${where}. The statement did not run.`)

/** Says what has failed, and takes the values out of the server's error. */
const explainFailure = (error: Error, assigns: ReadonlyArray<Assignment>): void => {
  const { message } = error
  const quoted = assigns.map(([, value]) => value).filter((value) => value && message.includes(value))
  const hidden = quoted.reduce<string>((text, value) => text.replaceAll(`"${value}"`, "?"), message)
  const names = assigns.map(([name]) => name).join(", ")
  error.message = `The statement did not run, since its settings (${names}) could not be applied: ${hidden}`
  error.stack = error.stack?.replace(message, () => error.message) ?? error.message
  for (const field of ["detail", "hint", "where"]) Object.defineProperty(error, field, { enumerable: false })
}
