// Variables come back by value. For all else that a set-up leaves, the statements that made it run again after each
// reset: in their order, each with the variables and role that it first had, and each unable to change stored data.
import { randomUUID } from "node:crypto"
import { isRejected, type Run } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import { redact } from "../../sqltext/redact.js"
import { words } from "../../sqltext/tokens.js"
import type { Variables } from "./baseline.js"

/** A statement that runs again after each reset. */
export interface Repeat {
  /** These bring back what the statements before it had set. */
  readonly context: ReadonlyArray<string>
  readonly text: string
  /** It does what a read-only session may not, such as to make a temporary table. */
  readonly needsWrite: boolean
}

export interface Repeater {
  readonly run: Run
  readonly classify: Classify
  /** Only their names matter: they differ between servers. */
  readonly variables: Variables
}

export const makesTemporary = /^\s*create\s+(or\s+replace\s+)?temporary\b/i
export const assigns = /:=|\binto\s*@/i
export const changesData = words("insert update delete replace")
export const runsOthers = words("call execute begin")
export const DATA_CHANGES = "insert|update|delete|replace|load|truncate"
export const DETACH = "xa_detach_on_prepare"
const changesTable =
  /^\s*(?:(?:alter|drop|truncate)\s+(?:temporary\s+)?table(?:\s+if\s+exists)?|truncate|(?:create|drop)\s+(?:\w+\s+)?index\s[^(]*?\son)\s+((?:`[^`]+`|[\w$.])+(?:\s*,\s*(?:`[^`]+`|[\w$.])+)*)/i

export const quote = (text: string): string => `"${redact(text, "mysql").trim()}"`

/** The tables that a statement alters, empties or drops. */
export const tablesChangedBy = (text: string): Array<string> => changesTable.exec(text)?.[1]!.split(",") ?? []

/** False only where the server counts the triggers that a session has reached, and says that there were none. */
export const mayHaveRunTrigger = async (run: Run): Promise<boolean> => {
  const text = "SHOW SESSION STATUS WHERE Variable_name REGEXP '^(Executed_triggers|Table_open_cache_triggers_)'"
  const counters = await run({ text })
  return counters.length === 0 || counters.some(([, count]) => count !== "0")
}

/** How many statements of each kind the session has run since its last reset, those of routines included. */
export const readCounters = async (run: Run, pattern: string): Promise<Map<string, number>> => {
  const rows = await run({ text: `SHOW SESSION STATUS WHERE Variable_name REGEXP '^Com_(${pattern})'` })
  return new Map(rows.map(([name, count]) => [name!.slice("Com_".length), Number(count)]))
}

export const countStatements = async (run: Run, pattern: string): Promise<number> =>
  [...(await readCounters(run, pattern)).values()].reduce((a, b) => a + b, 0)

/** The statement did not do this time what it did in the set-up. */
class Diverged extends Error {
  constructor(text: string, why: string) {
    super(`${quote(text)} in the connection's set-up ${why}`)
  }
}

/** False where the server, or one of the checks here, says no. */
export const succeeds = (work: Promise<unknown>): Promise<boolean> =>
  work.then(
    () => true,
    (error) => (isRejected(error) || error instanceof Diverged ? false : Promise.reject(error))
  )

/** A limit on rows would cut the pool's own questions short. */
export const NO_ROW_LIMITS = ["sql_select_limit = 18446744073709551615", "sql_big_selects = 1"]

/** What the pool overrides while it repeats. */
export const overrides = (variables: Variables, needsWrite: boolean): Array<string> => [
  "autocommit = 1",
  `${variables.has("transaction_read_only") ? "transaction" : "tx"}_read_only = ${needsWrite ? 0 : 1}`,
  ...NO_ROW_LIMITS
]

/** A routine can take another branch each time, so no earlier trial vouches for it: the server must, every time. */
export const repeat = async (
  { context, text, needsWrite }: Repeat,
  { run, classify, variables }: Repeater
): Promise<void> => {
  for (const sql of [...context, `SET ${overrides(variables, needsWrite).join(", ")}`]) await run({ text: sql })
  const { verb, takesLock } = classify(text)
  const tables = tablesChangedBy(text)
  for (const table of tables) {
    const [row] = await run({ text: `SHOW CREATE TABLE ${table}` })
    if (!makesTemporary.test(row![1]!)) throw new Diverged(text, "would change a stored table")
  }
  const once = async (): Promise<void> => {
    const [row] = await run({ text })
    if (takesLock && row?.length === 1 && row[0] === "0")
      throw new Diverged(text, "took a lock that is somebody else's now")
  }
  const isCall = runsOthers.has(verb)
  const mayRunCode = isCall || (needsWrite && tables.length === 0 && /\b(select|table\b[^]*\btable)\b/i.test(text))
  if (!mayRunCode) return once()

  // A procedure could commit an ordinary transaction, or begin one that may write. It can do neither inside XA.
  const xid = `'${randomUUID()}'`
  // While this is on, an XA transaction may not use temporary tables. Not every user may turn it off.
  const detaches = isCall && variables.get(DETACH) === "ON"
  const isLifted = detaches && (await succeeds(run({ text: `SET ${DETACH} = OFF` })))
  const before = needsWrite && (await countStatements(run, DATA_CHANGES))
  await run({ text: isCall ? `XA START ${xid}` : "START TRANSACTION" })
  let isSafe = false
  try {
    await once()
    isSafe = !needsWrite || (await countStatements(run, DATA_CHANGES)) === before
    if (!isSafe) throw new Diverged(text, "changed data when it was repeated, which has been rolled back")
  } finally {
    const ending = isCall
      ? [`XA END ${xid}`, isSafe ? `XA COMMIT ${xid} ONE PHASE` : `XA ROLLBACK ${xid}`]
      : [isSafe ? "COMMIT" : "ROLLBACK"]
    for (const sql of ending) await run({ text: sql })
    if (isLifted) await run({ text: `SET ${DETACH} = ON` })
  }
}
