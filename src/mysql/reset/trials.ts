// Runs a set-up's steps again on a reset session, unable to change stored data, to see what each one leaves behind.
import { CannotClean } from "../../session/CannotClean.js"
import type { Run } from "../../session/Wire.js"
import { readAssignments, readStoppedClock, readVariables, ROLE, setRole } from "./baseline.js"
import { countObjects, type ObjectCounts } from "./objectCounts.js"
import { assignsVariable, changesData, countStatements, DATA_CHANGES, makesTemporary, quote } from "./repeats.js"
import { type Repeat, repeat, type Repeater, runsOthers, succeeds, tablesChangedBy } from "./repeats.js"
import { changesSessionObjects, mayRunHiddenCode, reachesBeyondSession } from "./steps.js"
import { type Step, uncomment, usesLock } from "./steps.js"
import type { UserVariables } from "./userVariables.js"

/** What a set-up has left in the session, apart from system variables. */
export interface Leftovers {
  /** The assignment that stops the session's clock, if the set-up has stopped it. */
  readonly clock: ReadonlyArray<string>
  readonly userVariables: UserVariables
  readonly objects: ObjectCounts
  /** The definitions of the temporary tables whose names are known. */
  readonly tables: Map<string, string>
  /** The statements that put the rows of those tables back. */
  readonly refill: ReadonlyArray<string>
  /** The steps that may have run stored code. */
  readonly hiddenCode: ReadonlySet<Step>
}

export interface TrialSession extends Repeater {
  /** Resets the session to how it was at login. */
  readonly restart: () => Promise<void>
  readonly readUserVariables: () => Promise<UserVariables>
  readonly wanted: Leftovers
  /** How many times `restart` sets the resource group. */
  readonly ownGroups: number
}

/** What became of one step. */
export interface Trial extends Step {
  /** False if it was left out, or failed because it could not write. */
  readonly ran: boolean
  /** Set if it must be repeated after each reset. Its `context` does not have the user variables yet. */
  readonly repeat?: Repeat | undefined
  /** The user variables before it. */
  readonly values: ReadonlyMap<string, string>
}

export const cannotRepeat = (text: string, why: string, remedy: string): CannotClean =>
  new CannotClean(`${quote(text)} in the connection's set-up must run again after each reset, but ${why}`, remedy)

/** Names a table that no rollback reaches, such as a MyISAM one. With one about, no routine may be allowed to write. */
const findUntransactional = async (run: Run): Promise<string | null | undefined> => {
  const text = `SELECT TABLE_NAME FROM information_schema.TABLES JOIN information_schema.ENGINES USING (ENGINE)
    WHERE TABLE_SCHEMA = DATABASE() AND TABLE_TYPE <> 'TEMPORARY' AND TABLE_TYPE <> 'SEQUENCE' AND TRANSACTIONS = 'NO' LIMIT 1`
  return (await run({ text }))[0]?.[0]
}

export const trySteps = async (steps: ReadonlyArray<Step>, session: TrialSession): Promise<Array<Trial>> => {
  const { run, classify, wanted } = session
  const hasTables = wanted.objects.tables > 0
  const readEffects = async (): Promise<string> =>
    JSON.stringify([await countObjects(run, []), await countStatements(run, `${DATA_CHANGES}|drop_t|alter_table`)])
  const trials: Array<Trial> = []
  // The system variables after the last step that is to be repeated.
  let settled = await readVariables(run)
  for (const step of steps) {
    const { text } = step
    const { verb, controlsTransaction } = classify(uncomment(text))
    const mayHideCode = mayRunHiddenCode(step, classify)
    const { values } = await session.readUserVariables()
    const definesTable = makesTemporary.test(text) || (hasTables && tablesChangedBy(text).length > 0)
    const showsEffect = definesTable || changesSessionObjects.test(text) || usesLock.test(text) || changesData.has(verb)
    // A change of data matters only if it may be to a temporary table.
    const isWanted = changesData.has(verb)
      ? hasTables
      : showsEffect || mayHideCode || verb === "set" || assignsVariable.test(text)
    const isBeyond = verb === "set" && reachesBeyondSession(uncomment(text))
    if (!isWanted || isBeyond || (controlsTransaction && !mayHideCode)) {
      trials.push({ ...step, ran: false, values })
      continue
    }

    const found = await readVariables(run)
    const tryAs = async (needsWrite: boolean): Promise<boolean> => {
      const table = needsWrite && mayHideCode && (await findUntransactional(run))
      if (table && definesTable)
        throw cannotRepeat(text, `its routine could change ${table}, which has no rollback`, "call that by itself")
      return !table && succeeds(repeat({ context: [], text, needsWrite }, session))
    }
    const { chosen } = await readAssignments(run, found, settled, [])
    const clock = await readStoppedClock(run, found)
    const effects = await readEffects()
    // A read-only session may not even prepare a write.
    let needsWrite = definesTable || verb === "lock" || verb === "prepare"
    const changes = await countStatements(run, DATA_CHANGES)
    let ran = await tryAs(needsWrite)
    // A procedure that failed without trying to change data may have been refused a temporary table.
    const mayMakeTable = !ran && !showsEffect && hasTables && runsOthers.has(verb)
    if (mayMakeTable && (await countStatements(run, DATA_CHANGES)) === changes) ran = await tryAs((needsWrite = true))
    if (!ran || (!showsEffect && (await readEffects()) === effects)) {
      trials.push({ ...step, ran, values })
      continue
    }
    const role = found.get(ROLE) === settled.get(ROLE) ? [] : [setRole(found)]
    const context = [...role, `SET ${[...chosen, ...clock].join(", ")}`]
    trials.push({ ...step, ran, values, repeat: { context, text, needsWrite } })
    settled = await readVariables(run)
  }
  return trials
}
