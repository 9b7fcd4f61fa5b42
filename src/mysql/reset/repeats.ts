// A lock or a prepared statement cannot be copied as a variable can, so the set-up's statement that made it runs again
// after each reset. Each such repeat has the variables and role that it first had, and cannot change stored data.
import { randomUUID } from "node:crypto"
import { isRejected, type Run, succeedsUnless } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import { redact } from "../../sqltext/redact.js"
import { words } from "../../sqltext/tokens.js"
import type { Variables } from "./baseline.js"

/** A statement that runs again after each reset. */
export interface Repeat {
  /** These run first, and bring back the role and variables that the statement had in the set-up. */
  readonly context: ReadonlyArray<string>
  readonly text: string
  /** It does what a read-only session may not, such as to make a temporary table. */
  readonly needsWrite: boolean
}

export interface Repeater {
  readonly run: Run
  readonly classify: Classify
  /** They show which system variables this server has. */
  readonly variables: Variables
}

export const makesTemporary = /^\s*create\s+(or\s+replace\s+)?temporary\b/i
export const assignsVariable = /:=|\binto\s*@/i
export const changesData = words("insert update delete replace")
export const runsOthers = words("call execute begin")
export const DATA_CHANGES = "insert|update|delete|replace|load|truncate"
export const DETACH = "xa_detach_on_prepare"
const changesTable =
  /^\s*(?:(?:alter|drop|truncate)\s+(?:temporary\s+)?table(?:\s+if\s+exists)?|truncate|(?:create|drop)\s+(?:\w+\s+)?index\s[^(]*?\son)\s+((?:`[^`]+`|[\w$.])+(?:\s*,\s*(?:`[^`]+`|[\w$.])+)*)/i

export const quote = (text: string): string => `"${redact(text, "mysql").trim()}"`

/** The tables that a statement alters, empties or drops. */
export const tablesChangedBy = (text: string): Array<string> => changesTable.exec(text)?.[1]!.split(",") ?? []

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

/** False if the server refuses the work, or a repeat has `Diverged`. A lost connection is still an error. */
export const succeeds = succeedsUnless((error) => isRejected(error) || error instanceof Diverged)

/** A limit on rows would cut the pool's own questions short. */
export const NO_ROW_LIMITS = ["sql_select_limit = 18446744073709551615", "sql_big_selects = 1"]

/** The system variables that the pool sets for a repeat, whatever the set-up chose. */
export const overrides = (variables: Variables, needsWrite: boolean): Array<string> => [
  "autocommit = 1",
  `${variables.has("transaction_read_only") ? "transaction" : "tx"}_read_only = ${needsWrite ? 0 : 1}`,
  ...NO_ROW_LIMITS
]

/** Runs one repeat. A routine can take another branch than in its trial, so the server must keep it from writing each time. */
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
