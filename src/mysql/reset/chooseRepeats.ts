// Decides from the trials which statements of a set-up are repeated, and refuses a set-up that repeats cannot bring back.
import mysql from "mysql2"
import { CannotClean } from "../../session/CannotClean.js"
import { type Run, tryAsking } from "../../session/Wire.js"
import { readAssignments, readVariables, ROLE } from "./baseline.js"
import { areAllNamed, countObjects } from "./objectCounts.js"
import { assignsVariable, changesData, DETACH, makesTemporary, overrides, quote } from "./repeats.js"
import { type Repeat, repeat, succeeds } from "./repeats.js"
import { changesSessionObjects, mayRunHiddenCode, type Step, usesLock } from "./steps.js"
import { firstDifference, readDefinitions } from "./temporaryTables.js"
import { cannotRepeat, type Trial, type TrialSession, trySteps } from "./trials.js"

const readsLastStatement = /\b(last_insert_id|row_count|found_rows)\s*\(\s*\)/i

/** A repeat must not ask about a statement that is left out, as `LAST_INSERT_ID()` does about an INSERT. */
const refuseDependence = (trials: ReadonlyArray<Trial>): void => {
  for (const [index, { text, repeat }] of trials.entries()) {
    if (repeat && readsLastStatement.test(text) && trials.slice(0, index).some((earlier) => !earlier.repeat))
      throw cannotRepeat(text, "asks about an earlier statement, which does not", "put that answer in a variable first")
  }
}

/** A repeat must not follow a statement that is left out and may have changed a system variable or the role. */
const refuseLostSettings = async (trials: ReadonlyArray<Trial>, session: TrialSession): Promise<void> => {
  const { run, classify, variables } = session
  const first = trials.findIndex(
    (trial) => !trial.ran && (mayRunHiddenCode(trial, classify) || classify(trial.text).verb === "set")
  )
  const later = first >= 0 && trials.slice(first).find((trial) => trial.repeat)
  if (!later) return
  const end = await readVariables(run)
  const { chosen } = await readAssignments(run, variables, end, [])
  const ours = overrides(variables, false).map((assignment) => assignment.split(" ")[0])
  const names = [ROLE, ...chosen.map((assignment) => /\.(\w+)/.exec(assignment)![1]!)]
  if (names.every((name) => ours.includes(name) || variables.get(name) === end.get(name))) return
  const other = quote(trials[first]!.text)
  throw cannotRepeat(later.text, `follows ${other}, which cannot, and may change settings`, "put that statement last")
}

/**
 * A repeat must not draw from a stored sequence of MariaDB's, which no rollback undoes. The session must have run only
 * the repeats since its last reset.
 */
const refuseStoredSequences = async (run: Run): Promise<void> => {
  const text =
    "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES WHERE TABLE_TYPE = 'SEQUENCE' LIMIT 100000"
  for (const parts of await run({ text })) {
    const name = parts.map((part) => mysql.escapeId(part, true)).join(".")
    if (((await tryAsking(run, { text: `SELECT LASTVAL(${name}) LIMIT 1` }))?.[0] ?? null) === null) continue
    throw new CannotClean(
      `a statement of the connection's set-up must run again after each reset, but draws from the sequence ${name}`,
      "draw that value in a statement of its own"
    )
  }
}

/**
 * The rows of a temporary table whose name is unknown cannot be copied, so they are whatever the repeats put there. Then
 * no statement that could change that table may be left out.
 */
const refuseUnnamedTables = (
  steps: ReadonlyArray<Step>,
  trials: ReadonlyArray<Trial>,
  { classify, wanted }: TrialSession
): void => {
  if (areAllNamed(steps, wanted)) return
  const hasVerb = (verb: string): boolean => steps.some(({ text }) => classify(text).verb === verb)
  const leftOut = trials.find(({ ran, text }, index) => {
    const { verb, mayWrite } = classify(text)
    const mayFill = wanted.hiddenCode.has(steps[index]!) || (mayWrite && hasVerb("use") && changesData.has(verb))
    return verb === "rollback" || (!ran && mayFill)
  })
  if (!leftOut) return
  throw new CannotClean(
    `${quote(leftOut.text)} in the connection's set-up cannot be repeated, and may change a temporary table whose name the pool does not know`,
    "end the set-up with SHOW CREATE TABLE for each temporary table"
  )
}

/**
 * The value that the user variable `name` must have when step `index` is repeated. After its last assignment that is the
 * value with which the set-up ended, and not the trial's: `SET @id = UUID()` gives another each time.
 */
const valueBefore = (
  index: number,
  name: string,
  trials: ReadonlyArray<Trial>,
  end: ReadonlyMap<string, string>,
  { classify, wanted }: TrialSession
): string => {
  const last = end.get(name)
  const final = wanted.userVariables.values.get(name)
  const changed = trials.findLastIndex(({ values }) => values.get(name) !== last)
  const mentions = (text: string): boolean => text.toLowerCase().includes(name.slice(2, -1).toLowerCase())
  const mayHaveSet = (trial: Trial): boolean =>
    !trial.ran &&
    (mayRunHiddenCode(trial, classify) ||
      (mentions(trial.text) && (assignsVariable.test(trial.text) || classify(trial.text).verb === "set")))
  const isSettled = changed < index && (last === final || !trials.slice(index).some(mayHaveSet))
  if (isSettled) return final ?? "NULL"
  const { text, values } = trials[index]!
  const since = trials.slice(0, index).findLastIndex((trial) => trial.values.get(name) !== values.get(name))
  const other = mentions(text) && trials.slice(since + 1, index).find(mayHaveSet)
  if (other) {
    const why = `uses a variable that ${quote(other.text)}, which cannot, may have set`
    throw cannotRepeat(text, why, "give that value a variable that nothing changes later")
  }
  return values.get(name) ?? "NULL"
}

/** The repeats have made fewer objects than the set-up did. */
const explainMissing = async (trials: ReadonlyArray<Trial>, session: TrialSession): Promise<CannotClean> => {
  const { run, classify, wanted } = session
  const { tables } = wanted.objects
  const leftOut = trials.filter(
    (trial) =>
      !trial.repeat &&
      (mayRunHiddenCode(trial, classify) ||
        [makesTemporary, changesSessionObjects, usesLock].some((kind) => kind.test(trial.text)))
  )
  const suspects = leftOut.map(({ text }) => quote(text)).join(" or ") || "a statement"
  const detaches = tables > 0 && session.variables.get(DETACH) === "ON"
  const mayNeedRight = detaches && !(await succeeds(run({ text: `SET ${DETACH} = OFF` })))
  return new CannotClean(
    `${suspects} in the connection's set-up leaves a temporary table, lock or prepared statement, and cannot be repeated with stored data safe from it`,
    `${tables > 0 && !areAllNamed(trials, wanted) ? "end the set-up with SHOW CREATE TABLE for each temporary table, or " : ""}make that in a statement of its own${mayNeedRight ? ", or GRANT SESSION_VARIABLES_ADMIN if the procedure changes no data" : ""}`
  )
}

/** Finds the statements that give a reset session all that the set-up left, and change no stored data. */
export const chooseRepeats = async (steps: ReadonlyArray<Step>, session: TrialSession): Promise<Array<Repeat>> => {
  const { run, restart, wanted } = session
  await restart()
  const trials = await trySteps(steps, session)
  const end = (await session.readUserVariables()).values
  refuseDependence(trials)
  await refuseLostSettings(trials, session)
  const names = [...new Set([wanted.userVariables, ...trials].flatMap(({ values }) => [...values.keys()]))]
  const repeats = trials.flatMap(({ repeat }, index) => {
    if (!repeat) return []
    const values = names.map((name) => `${name} = ${valueBefore(index, name, trials, end, session)}`)
    return [{ ...repeat, context: names.length > 0 ? [...repeat.context, `SET ${values.join(", ")}`] : repeat.context }]
  })

  // A trial that failed half way may have left something, so the repeats are proved on a fresh session.
  await restart()
  for (const each of repeats) {
    if (!(await succeeds(repeat(each, session))))
      throw cannotRepeat(each.text, "fails when it does", "make it independent of the statements that change data")
  }
  const got = await countObjects(run, [], session.ownGroups)
  const { tables, others } = wanted.objects
  if (got.tables < tables || got.others.some((count, index) => count < others[index]!))
    throw await explainMissing(trials, session)
  refuseUnnamedTables(steps, trials, session)
  if (tables === 0) return repeats
  await refuseStoredSequences(run)
  const different = firstDifference(wanted.tables, await readDefinitions(run, wanted.tables.keys()))
  if (!different) return repeats
  throw new CannotClean(
    `the connection's set-up does not give the same ${different} again`,
    "define each temporary table in a statement of its own, which changes nothing else and is the same each time"
  )
}
