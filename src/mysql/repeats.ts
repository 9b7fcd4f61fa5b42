// Variables come back by value. For all else that a set-up leaves, its statements must run again after each reset.
import { isRejected, type Run } from "../session/Wire.js"
import type { Classify } from "../sqltext/classify.js"
import { redact } from "../sqltext/redact.js"
import { split } from "../sqltext/split.js"
import { words } from "../sqltext/tokens.js"
import { CannotClean } from "../session/CannotClean.js"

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

const makesTemporary = /^\s*create\s+(or\s+replace\s+)?temporary\b/i
const makesTable = /^\s*create\s+(or\s+replace\s+)?table\b/i
const changesTable =
  /^\s*(?:(?:alter|drop|truncate)\s+(?:temporary\s+)?table(?:\s+if\s+exists)?|truncate|(?:create|drop)\s+(?:\w+\s+)?index\s[^(]*?\son)\s+((?:`[^`]+`|[\w$.])+)/i
const shapesSession = /^\s*(prepare|deallocate|drop\s+prepare|handler|lock|unlock|set\s+resource\s+group)\b/i
const usesLock = /\b(get_lock|release_lock|release_all_locks)\s*\(/i
const changesData = words("insert update delete replace")
const mayCall = words("set select with do insert update delete replace")
const runsOthers = words("call execute begin")

const readCounters = async (run: Run, pattern: string): Promise<Map<string, number>> => {
  const rows = await run({ text: `SHOW SESSION STATUS WHERE Variable_name REGEXP '^Com_(${pattern})'` })
  return new Map(rows.map(([name, count]) => [name!.slice("Com_".length), Number(count)]))
}

const countDataChanges = async (run: Run): Promise<number> =>
  [...(await readCounters(run, "insert|update|delete|replace|load|truncate")).values()].reduce((a, b) => a + b, 0)

export const stepsOf = (text: string, changedSession: boolean): Array<Step> =>
  (split(text, "mysql") ?? [{ text }]).map((part) => ({ text: part.text, changedSession }))

/** It lets go of the session's locks, to count them. `texts` are the statements that have run. */
export const readHoldings = async (run: Run, texts: ReadonlyArray<string>): Promise<Holdings> => {
  const counters = await readCounters(run, "create_t|prepare_sql|dealloc_sql|ha_open|lock_tables|set_resource_group")
  const count = (name: string): number => counters.get(name) ?? 0
  const locks = Number((await run({ text: "SELECT RELEASE_ALL_LOCKS() LIMIT 1" }))[0]![0])
  // Oracle's MySQL counts temporary tables with the others.
  const permanent = texts.filter((text) => makesTable.test(text)).length
  const prepared = count("prepare_sql") - count("dealloc_sql")
  return {
    tables: counters.get("create_temporary_table") ?? Math.max(0, count("create_table") - permanent),
    others: [locks, prepared, count("ha_open"), count("lock_tables"), count("set_resource_group")]
  }
}

export interface Rehearsal {
  readonly run: Run
  readonly classify: Classify
  /** Resets the session, and restores its variables. */
  readonly clean: () => Promise<void>
  /** What the set-up left. */
  readonly wanted: Holdings
  /** Whether the variables that a routine has set are known by name. */
  readonly knowsVariables: boolean
}

/** Finds the statements that give a reset session all that the set-up left, and change no stored data. */
export const chooseRepeats = async (
  steps: ReadonlyArray<Step>,
  { run, classify, clean, wanted, knowsVariables }: Rehearsal
): Promise<Array<string>> => {
  const isOpaque = ({ text, changedSession }: Step): boolean => {
    const traits = classify(text)
    if (traits.transaction !== "same") return false
    return changedSession || runsOthers.has(traits.verb) || (mayCall.has(traits.verb) && traits.callsRoutine)
  }
  const holdsAny = wanted.tables > 0 || wanted.others.some(Boolean)
  if (!holdsAny && (knowsVariables || !steps.some(isOpaque))) return []

  const works = (text: string): Promise<boolean> =>
    run({ text }).then(
      () => true,
      (error) => (isRejected(error) ? false : Promise.reject(error))
    )
  const worksIn = async (access: "ONLY" | "WRITE", text: string): Promise<boolean> => {
    await run({ text: `SET SESSION TRANSACTION READ ${access}` })
    return works(text)
  }
  /** A read-only transaction may not make a temporary table, so here the server's counters must vouch for a call. */
  const onlyMakesTables = async (text: string): Promise<boolean> => {
    const before = await countDataChanges(run)
    if (await worksIn("ONLY", text)) return true
    if ((await countDataChanges(run)) > before) return false
    await run({ text: "SET SESSION TRANSACTION READ WRITE" })
    await run({ text: "START TRANSACTION" })
    const isSafe = (await works(text)) && (await countDataChanges(run)) === before
    await run({ text: isSafe ? "COMMIT" : "ROLLBACK" })
    return isSafe
  }
  const isTemporary = async (table: string): Promise<boolean> =>
    (await works(`SHOW CREATE TABLE ${table}`)) &&
    makesTemporary.test((await run({ text: `SHOW CREATE TABLE ${table}` }))[0]![1]!)
  const isRepeated = async (step: Step): Promise<boolean> => {
    const { text } = step
    const table = changesTable.exec(text)?.[1]
    if (table) return wanted.tables > 0 && (await isTemporary(table)) && worksIn("WRITE", text)
    if (makesTemporary.test(text) || shapesSession.test(text)) return worksIn("WRITE", text)
    // A read-only transaction may still fill a temporary table.
    if (changesData.has(classify(text).verb)) return wanted.tables > 0 && worksIn("ONLY", text)
    if (!isOpaque(step)) return usesLock.test(text) && worksIn("ONLY", text)
    return wanted.tables > 0 ? onlyMakesTables(text) : worksIn("ONLY", text)
  }

  const repeats: Array<string> = []
  const leftOut: Array<string> = []
  await clean()
  for (const step of steps) {
    if (await isRepeated(step)) repeats.push(step.text)
    else if (isOpaque(step)) leftOut.push(step.text)
  }
  const culprit = leftOut.map((text) => `"${redact(text, "mysql")}"`).join(" or ") || "a statement"
  const problem = `${culprit} in the connection's set-up cannot be repeated without changing data`

  // The trials that failed half way have left their traces.
  await clean()
  for (const text of repeats) await run({ text })
  const got = await readHoldings(run, repeats)
  if (got.tables < wanted.tables || got.others.some((count, index) => count < wanted.others[index]!)) {
    throw new CannotClean(
      `${problem}, and leaves a temporary table, lock or prepared statement`,
      "make that in a statement of its own"
    )
  }
  if (!knowsVariables && leftOut.length > 0) {
    throw new CannotClean(
      `${problem}, and this user may not list the variables that it sets`,
      "GRANT SELECT ON performance_schema.user_variables_by_thread"
    )
  }
  return repeats
}
