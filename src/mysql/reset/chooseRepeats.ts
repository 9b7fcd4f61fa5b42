// Runs a set-up again, unable to write, to learn which of its statements must be repeated, and under what settings.
import mysql from "mysql2"
import { CannotClean } from "../../session/CannotClean.js"
import { type Run, tryAsking } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import { split } from "../../sqltext/split.js"
import { Scanner, words } from "../../sqltext/tokens.js"
import { readAssignments, readStoppedClock, readVariables, ROLE, setRole } from "./baseline.js"
import { countStatements, DATA_CHANGES, makesTemporary, quote, readCounters, type Repeat, repeat } from "./repeats.js"
import {
  assigns,
  changesData,
  DETACH,
  mayHaveRunTrigger,
  overrides,
  type Repeater,
  runsOthers,
  succeeds,
  tablesChangedBy
} from "./repeats.js"
import { firstDifference, readDefinitions } from "./temporaryTables.js"
import type { UserVariables } from "./userVariables.js"

/** One statement of a set-up. */
export interface Step {
  readonly text: string
  /** The server said that it changed the session, though its text does not show how. */
  readonly changedSession: boolean
}

/** How many temporary tables, prepared statements, locks and so on a session has got since its last reset. */
export interface Holdings {
  readonly tables: number
  readonly others: ReadonlyArray<number>
}

const makesTable = /^\s*create\s+(or\s+replace\s+)?table\b/i
const shapesSession = /^\s*(use|prepare|deallocate|drop\s+prepare|handler|lock|unlock|set\s+resource\s+group)\b/i
const usesLock = /\b(get_lock|release_lock|release_all_locks)\s*\(/i
const serverScopes = words("global persist persist_only")
const readsLastStatement = /\b(last_insert_id|row_count|found_rows)\s*\(\s*\)/i
const mayCall = words("set select with do insert update delete replace create")

/** A dump puts its settings in comments that the server executes. */
const uncomment = (text: string): string => text.replace(/^\s*\/\*M?!\d*\s*((?:set|create)\b[^]*?)\*\/[\s;]*$/i, "$1")

/** A SET that changes the server or an account, or that runs another statement. */
const reachesBeyondSession = (text: string): boolean => {
  for (const token = new Scanner(text, "mysql"); token.nextSignificant();)
    if (
      token.kind === "unsure" ? /global|persist/i.test(text) : token.kind === "word" && serverScopes.has(token.folded)
    )
      return true
  return /^set (password|default role|statement) /.test(split(text, "mysql")?.[0]?.head ?? "")
}

/** The patterns here expect no comments. One that the server executes is not a gap, and stays. */
const withoutComments = (text: string): string => {
  let result = ""
  for (const token = new Scanner(text, "mysql"); token.next();)
    result += token.kind === "gap" && token.text.trim() && !token.text.startsWith("/*+") ? " " : token.text
  return result
}

export const stepsOf = (text: string, changedSession: boolean): Array<Step> =>
  (split(text, "mysql") ?? [{ text }]).map((part) => ({ text: withoutComments(part.text), changedSession }))

/** It lets go of the session's locks, to count them. `texts` are the statements that have run. */
export const readHoldings = async (run: Run, texts: ReadonlyArray<string>): Promise<Holdings> => {
  const counters = await readCounters(
    run,
    "create_t|create_sequence|prepare_sql|dealloc_sql|ha_open|lock_tables|set_resource_group"
  )
  const count = (name: string): number => counters.get(name) ?? 0
  const locks = Number((await run({ text: "SELECT RELEASE_ALL_LOCKS() LIMIT 1" }))[0]![0])
  // Oracle's MySQL counts temporary tables with the others.
  const permanent = texts.filter((text) => makesTable.test(text)).length
  const prepared = count("prepare_sql") - count("dealloc_sql")
  return {
    tables:
      count("create_sequence") +
      (counters.get("create_temporary_table") ?? Math.max(0, count("create_table") - permanent)),
    others: [locks, prepared, count("ha_open"), count("lock_tables"), count("set_resource_group")]
  }
}

export const holdsAny = ({ tables, others }: Holdings): boolean => tables > 0 || others.some(Boolean)

/** It may run code that its text does not show. */
const isOpaque = ({ text, changedSession }: Step, classify: Classify): boolean => {
  const { transaction, verb, callsRoutine } = classify(text)
  // In a list of columns, what looks like a call is a name or a type.
  const fillsTemporary = makesTemporary.test(text) && /\bselect\b/i.test(text)
  if (transaction !== "same" || (verb === "create" && !fillsTemporary)) return false
  return changedSession || runsOthers.has(verb) || (mayCall.has(verb) && callsRoutine)
}

/** The steps that may have run stored code: a routine, a trigger, or a function behind a view. */
export const findHiddenCode = async (steps: ReadonlyArray<Step>, run: Run, classify: Classify): Promise<Set<Step>> => {
  const candidates = steps.filter((step) => isOpaque(step, classify) || mayCall.has(classify(step.text).verb))
  // The usual set-up has nothing but SET name = value.
  if (candidates.every((step) => !isOpaque(step, classify) && /^\s*set\b[^(]*$/i.test(step.text))) return new Set()
  const hasTriggers = await mayHaveRunTrigger(run)
  const rows = await run({
    text: `SELECT LOWER(ROUTINE_NAME), 'ROUTINE' FROM information_schema.ROUTINES UNION ALL
      SELECT LOWER(TABLE_NAME), TABLE_TYPE FROM information_schema.TABLES WHERE TABLE_TYPE IN ('VIEW', 'BASE TABLE') LIMIT 1000000`
  })
  const stored = new Set(rows.map(([name, kind]) => `${kind} ${name}`))
  const reachesCode = ({ text, changedSession }: Step): boolean => {
    const { verb } = classify(text)
    const names = [...text.toLowerCase().matchAll(/(?:`([^`]+)`|([\w$\u0080-\uffff]+))(\s*\()?/g)]
    const isCode = ([, quotedName, word, bracket]: RegExpExecArray): boolean => {
      const is = (kind: string): boolean => stored.has(`${kind} ${quotedName ?? word}`)
      return is("VIEW") || (!!bracket && is("ROUTINE")) || (hasTriggers && changesData.has(verb) && is("BASE TABLE"))
    }
    return (
      (changedSession && isOpaque({ text, changedSession }, classify)) || runsOthers.has(verb) || names.some(isCode)
    )
  }
  return new Set(candidates.filter(reachesCode))
}

/** Where variables cannot be listed, those of stored code are out of reach: running it again could give other values. */
export const refuseHiddenVariables = (hiddenCode: ReadonlySet<Step>): void => {
  for (const { text } of hiddenCode) {
    throw new CannotClean(
      `${quote(text)} in the connection's set-up may set variables through a routine, trigger or view, and this user may not list them`,
      "GRANT SELECT ON performance_schema.user_variables_by_thread, with performance_schema on"
    )
  }
}

export interface Rehearsal extends Repeater {
  /** Resets the session to how it was at login. */
  readonly restart: () => Promise<void>
  readonly readUserVariables: () => Promise<UserVariables>
  /** What the set-up left. */
  readonly wanted: {
    readonly holdings: Holdings
    readonly variables: UserVariables
    /** The temporary tables that its texts name. Their rows come back by value. */
    readonly tables: Map<string, string>
    readonly hiddenCode: ReadonlySet<Step>
  }
}

/** What became of one step. */
interface Trial extends Step {
  /** It ran, as opposed to being left out. */
  readonly ran: boolean
  /** Set if it must be repeated. Its context lacks the user variables. */
  readonly repeat?: Repeat | undefined
  /** The user variables before it. */
  readonly values: ReadonlyMap<string, string>
}

const cannotRepeat = (text: string, why: string, remedy: string): CannotClean =>
  new CannotClean(`${quote(text)} in the connection's set-up must run again after each reset, but ${why}`, remedy)

/** A rollback does not reach these, so a routine that may write cannot be let near them. */
const findUntransactional = async (run: Run): Promise<string | null | undefined> => {
  const text = `SELECT TABLE_NAME FROM information_schema.TABLES JOIN information_schema.ENGINES USING (ENGINE)
    WHERE TABLE_SCHEMA = DATABASE() AND TABLE_TYPE <> 'TEMPORARY' AND TABLE_TYPE <> 'SEQUENCE' AND TRANSACTIONS = 'NO' LIMIT 1`
  return (await run({ text }))[0]?.[0]
}

const trySteps = async (steps: ReadonlyArray<Step>, rehearsal: Rehearsal): Promise<Array<Trial>> => {
  const { run, classify, wanted } = rehearsal
  const hasTables = wanted.holdings.tables > 0
  const readTraces = async (): Promise<string> =>
    JSON.stringify([await readHoldings(run, []), await countStatements(run, `${DATA_CHANGES}|drop_t|alter_table`)])
  const trials: Array<Trial> = []
  let settled = await readVariables(run)
  for (const step of steps) {
    const { text } = step
    const { verb, controlsTransaction } = classify(uncomment(text))
    const opaque = isOpaque(step, classify)
    const { values } = await rehearsal.readUserVariables()
    const shapesTable = makesTemporary.test(text) || (hasTables && tablesChangedBy(text).length > 0)
    const isPlainly = shapesTable || shapesSession.test(text) || usesLock.test(text) || changesData.has(verb)
    const isWanted = changesData.has(verb) ? hasTables : isPlainly || opaque || verb === "set" || assigns.test(text)
    const isBeyond = verb === "set" && reachesBeyondSession(uncomment(text))
    if (!isWanted || isBeyond || (controlsTransaction && !opaque)) {
      trials.push({ ...step, ran: false, values })
      continue
    }

    const found = await readVariables(run)
    const tryAs = async (needsWrite: boolean): Promise<boolean> => {
      const table = needsWrite && opaque && (await findUntransactional(run))
      if (table && shapesTable)
        throw cannotRepeat(text, `its routine could change ${table}, which has no rollback`, "call that by itself")
      return !table && succeeds(repeat({ context: [], text, needsWrite }, rehearsal))
    }
    const { chosen } = await readAssignments(run, found, settled, [])
    const clock = await readStoppedClock(run, found)
    const traces = await readTraces()
    // A read-only session may not even prepare a write.
    let needsWrite = shapesTable || verb === "lock" || verb === "prepare"
    const changes = await countStatements(run, DATA_CHANGES)
    let ran = await tryAs(needsWrite)
    // A procedure may have been stopped at a temporary table, as opposed to a change of data.
    const mayMakeTable = !ran && !isPlainly && hasTables && runsOthers.has(verb)
    if (mayMakeTable && (await countStatements(run, DATA_CHANGES)) === changes) ran = await tryAs((needsWrite = true))
    if (!ran || (!isPlainly && (await readTraces()) === traces)) {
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

/** A repeat must not depend on a statement that is left out. */
const refuseDependence = (trials: ReadonlyArray<Trial>): void => {
  for (const [index, { text, repeat }] of trials.entries()) {
    if (repeat && readsLastStatement.test(text) && trials.slice(0, index).some((earlier) => !earlier.repeat))
      throw cannotRepeat(text, "asks about an earlier statement, which does not", "put that answer in a variable first")
  }
}

/** Whether `tables` are all the temporary tables that the session has, given that it has `made` this many. */
export const areAllNamed = (steps: ReadonlyArray<Step>, tables: Map<string, string>, made: number): boolean => {
  const madeByName = steps.filter(({ text }) => makesTemporary.test(text)).length
  const changesDatabase = steps.some(({ text }) => /^\s*use\b/i.test(text))
  // One table can go by several names.
  return new Set(tables.values()).size >= made || (madeByName >= made && !changesDatabase)
}

/** No rollback reaches a sequence of MariaDB's. The session must have been reset, and have run only the repeats since. */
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

/** A table that no text names cannot be read, so it is as the repeats leave it. Nothing that could touch it may be left out. */
const refuseUnnamedTables = (
  steps: ReadonlyArray<Step>,
  trials: ReadonlyArray<Trial>,
  { classify, wanted }: Rehearsal
): void => {
  if (areAllNamed(steps, wanted.tables, wanted.holdings.tables)) return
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

/** Nor on a setting that such a statement has made. */
const refuseLostSettings = async (trials: ReadonlyArray<Trial>, rehearsal: Rehearsal): Promise<void> => {
  const { run, classify, variables } = rehearsal
  const first = trials.findIndex(
    (trial) => !trial.ran && (isOpaque(trial, classify) || classify(trial.text).verb === "set")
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

/** From its last assignment on, a variable has the value that the set-up left, whatever the rehearsal computed. */
const valueBefore = (
  index: number,
  name: string,
  trials: ReadonlyArray<Trial>,
  end: ReadonlyMap<string, string>,
  { classify, wanted }: Rehearsal
): string => {
  const last = end.get(name)
  const final = wanted.variables.values.get(name)
  const changed = trials.findLastIndex(({ values }) => values.get(name) !== last)
  const mentions = (text: string): boolean => text.toLowerCase().includes(name.slice(2, -1).toLowerCase())
  const mayHaveSet = (trial: Trial): boolean =>
    !trial.ran &&
    (isOpaque(trial, classify) ||
      (mentions(trial.text) && (assigns.test(trial.text) || classify(trial.text).verb === "set")))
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

/** Finds the statements that give a reset session all that the set-up left, and change no stored data. */
export const chooseRepeats = async (steps: ReadonlyArray<Step>, rehearsal: Rehearsal): Promise<Array<Repeat>> => {
  const { run, classify, restart, wanted } = rehearsal
  await restart()
  const trials = await trySteps(steps, rehearsal)
  const end = (await rehearsal.readUserVariables()).values
  refuseDependence(trials)
  await refuseLostSettings(trials, rehearsal)
  const names = [...new Set([wanted.variables, ...trials].flatMap(({ values }) => [...values.keys()]))]
  const repeats = trials.flatMap(({ repeat }, index) => {
    if (!repeat) return []
    const values = names.map((name) => `${name} = ${valueBefore(index, name, trials, end, rehearsal)}`)
    return [{ ...repeat, context: names.length > 0 ? [...repeat.context, `SET ${values.join(", ")}`] : repeat.context }]
  })

  // The trials that failed half way have left their traces.
  await restart()
  for (const each of repeats) {
    if (!(await succeeds(repeat(each, rehearsal))))
      throw cannotRepeat(each.text, "fails when it does", "make it independent of the statements that change data")
  }
  const got = await readHoldings(run, [])
  const { tables, others } = wanted.holdings
  if (got.tables >= tables && got.others.every((count, index) => count >= others[index]!)) {
    refuseUnnamedTables(steps, trials, rehearsal)
    if (tables > 0) await refuseStoredSequences(run)
    const different = tables > 0 && firstDifference(wanted.tables, await readDefinitions(run, wanted.tables.keys()))
    if (!different) return repeats
    throw new CannotClean(
      `the connection's set-up does not give the same ${different} again`,
      "define each temporary table in a statement of its own, which changes nothing else and is the same each time"
    )
  }
  const leftOut = trials.filter(
    (trial) =>
      !trial.repeat &&
      (isOpaque(trial, classify) || [makesTemporary, shapesSession, usesLock].some((kind) => kind.test(trial.text)))
  )
  const culprit = leftOut.map(({ text }) => quote(text)).join(" or ") || "a statement"
  const detaches = tables > 0 && rehearsal.variables.get(DETACH) === "ON"
  const mayNeedRight = detaches && !(await succeeds(run({ text: `SET ${DETACH} = OFF` })))
  throw new CannotClean(
    `${culprit} in the connection's set-up leaves a temporary table, lock or prepared statement, and cannot be repeated with stored data safe from it`,
    `${tables > 0 ? "end the set-up with SHOW CREATE TABLE for each temporary table, or " : ""}make that in a statement of its own${mayNeedRight ? ", or GRANT SESSION_VARIABLES_ADMIN if the procedure changes no data" : ""}`
  )
}
