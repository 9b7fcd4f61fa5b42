// Finds the statements of a set-up that must run again after each cleaning, to make its temporary objects and the like.
import { CannotClean } from "../../session/CannotClean.js"
import { isRejected, type Run, type Statement, succeedsUnless } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import { redact } from "../../sqltext/redact.js"
import { split } from "../../sqltext/split.js"
import { Scanner, words } from "../../sqltext/tokens.js"
import { reachesCode } from "./reachesCode.js"
import { type Definitions, readDefinitions } from "./temporaryTables.js"

/** Fails if this transaction has locked a stored table in order to change it. */
const CHECK_NO_CHANGE = `SELECT ('a repeated statement of onConnect has changed data in ' || relname)::int
  FROM pg_catalog.pg_locks JOIN pg_catalog.pg_class ON oid = relation
  WHERE pid = pg_catalog.pg_backend_pid() AND mode NOT IN ('AccessShareLock', 'RowShareLock')
    AND (relation > 16383 OR relname = 'pg_largeobject') AND relpersistence <> 't'`

const headOf = (text: string): string => split(text, "postgres")![0]!.head

/** These take the locks of the writes in their text, but do not run them. */
const onlyDefines = (text: string): boolean =>
  /^(prepare|create (or replace )?(function|procedure)) /.test(headOf(text))

/** `NOTIFY` at the start of a statement, as opposed to a column or a word in a comment. */
const NOTIFY = String.raw`(^|[;$\n]|\m(begin|then|else|loop)\s)\s*notify\s+(/\*|[\w"]+\s*(,\s*'|[;$]|$))`
/** The same in a string, in code that runs strings. */
const DYNAMIC_NOTIFY = String.raw`\mexecute\M.*'\s*notify\s|'\s*notify\s.*\mexecute\M`
/** Effects that take no lock on a table, so that no guard would see them. */
const UNLOCKED_EFFECTS = String.raw`${NOTIFY}|${DYNAMIC_NOTIFY}|\m(pg_notify|lo_create?|dblink_exec)\s*\(`

const runsNoCode = (text: string): boolean =>
  onlyDefines(text) || /^create (or replace )?(temp(orary)? )?(trigger|view) /.test(headOf(text))

/** The statements of a transaction that runs `statement`, and fails if that changes stored data. */
export const guarded = (statement: Statement): Array<Statement> => {
  if (onlyDefines(statement.text)) return [statement]
  // A cursor reads the catalog as it was when it was declared, so it still sees a table that the statement drops.
  const declare = `DECLARE effect_connection_pool_guard CURSOR FOR ${CHECK_NO_CHANGE}`
  // The set-up may have made the table in such a transaction, and left the default read-only.
  const access = headOf(statement.text).startsWith("create ") ? [{ text: "SET TRANSACTION READ WRITE" }] : []
  return [
    ...access,
    { text: declare },
    statement,
    { text: "FETCH effect_connection_pool_guard" },
    { text: CHECK_NO_CHANGE }
  ]
}

export const runInTransaction = async (run: Run, statements: ReadonlyArray<Statement>): Promise<void> => {
  await run({ text: "BEGIN", pins: true })
  try {
    for (const statement of statements) await run(statement)
  } catch (error) {
    await run({ text: "ROLLBACK" })
    throw error
  }
  await run({ text: "COMMIT" })
}

const shapesSession = words("set reset prepare declare deallocate")
const calls = words("select with do call")
const changesData = words("insert update delete merge execute")
const changesSchema = /^(create|alter|grant|revoke|comment|truncate|discard temp|drop (table|view|index|sequence)\b)/
const temporaryWords = words("temp temporary pg_temp")

/** It is a `CREATE` or `SELECT INTO` that says so before its first bracket, or right after the `INTO`. */
const makesTemporary = (text: string, verb: string): boolean => {
  let last = ""
  for (const token = new Scanner(text, "postgres"); token.nextSignificant(); last = token.folded) {
    if (verb === "create" && token.is("(")) return false
    if (temporaryWords.has(token.folded) && (verb === "create" || last === "into")) return true
  }
  return false
}

/** Each statement by itself, without those whose work a later `DISCARD ALL` or `DEALLOCATE ALL` has undone. */
const lastingStatements = (setUp: ReadonlyArray<Statement>): Array<Statement> => {
  const all = setUp.flatMap(({ text, values }) => split(text, "postgres")?.map((it) => ({ ...it, values })) ?? [])
  const discarded = all.findLastIndex(({ head }) => head === "discard all")
  const deallocated = all.findLastIndex(({ head }) => /^deallocate (prepare )?all$/.test(head))
  return all
    .filter(({ head }, index) => index > discarded && !(index <= deallocated && /^(prepare|deallocate) /.test(head)))
    .map(({ text, values }) => ({ text, values }))
}

const succeeds = succeedsUnless(isRejected)

const firstDifference = (wanted: Definitions, got: Definitions): string | undefined =>
  ([...wanted].find(([line]) => !got.has(line)) ?? [...got].find(([line]) => !wanted.has(line)))?.[1]

/** How a set-up is tried again on a cleaned session. */
export interface Rehearsal {
  readonly run: Run
  readonly classify: Classify
  readonly clean: () => void
  /** For a query or call that changes the session in a way that cannot be restored by value. */
  readonly mayBeNeeded: (text: string) => boolean
  readonly wanted: Definitions
  /** A temporary table whose rows cannot come back by value, so that whatever may fill it must run again. */
  readonly filledByRepeats: string | undefined
}

/**
 * Tries first the statements whose text shows that they are needed, and then all that may be. The server says which of
 * them write, and those are left out. It rejects unless the rest give exactly the `wanted` objects.
 */
export const chooseRepeats = async (
  setUp: ReadonlyArray<Statement>,
  { run, classify, clean, mayBeNeeded, wanted, filledByRepeats }: Rehearsal
): Promise<Array<Statement>> => {
  const statements = lastingStatements(setUp)
  // A GRANT or a CREATE FUNCTION may be about stored objects, and must then not run for every loan.
  const changesDefinitions = async (attempt: () => Promise<boolean>): Promise<boolean> => {
    const before = await readDefinitions(run)
    return (await attempt()) && firstDifference(before, await readDefinitions(run)) !== undefined
  }
  const isRepeated = (statement: Statement, onlyEvident: boolean): Promise<boolean> | false => {
    const { text } = statement
    const { verb, plain, mayWrite, maySet } = classify(text)
    const works = async (readOnly: boolean): Promise<boolean> =>
      (runsNoCode(text) ||
        !(await reachesCode(run, text, UNLOCKED_EFFECTS, changesData.has(verb) || verb === "truncate"))) &&
      succeeds(readOnly ? run({ ...statement, readOnly, pins: true }) : runInTransaction(run, guarded(statement)))
    if (makesTemporary(text, verb)) return works(false)
    // A later constraint may depend on the rows. A read-only transaction can still fill a temporary table.
    if (changesData.has(verb)) return !onlyEvident && works(true)
    if (shapesSession.has(verb) && !plain) return works(onlyEvident)
    if (calls.has(verb) && (mayBeNeeded(text) || (!onlyEvident && (mayWrite || maySet)))) return works(onlyEvident)
    if (onlyEvident || !changesSchema.test(headOf(text))) return false
    return verb === "truncate" ? works(false) : changesDefinitions(() => works(false))
  }

  const mayWrite = ({ text }: Statement): boolean => classify(text).mayWrite && classify(text).verb !== "listen"

  for (let onlyEvident = !filledByRepeats; ; onlyEvident = false) {
    const repeats: Array<Statement> = []
    clean()
    for (const statement of statements) if (await isRepeated(statement, onlyEvident)) repeats.push(statement)
    const leftOut = statements.filter((it) => !repeats.includes(it) && mayWrite(it))
    const lost = firstDifference(wanted, await readDefinitions(run)) ?? (leftOut.length > 0 && filledByRepeats)
    if (!lost) return repeats
    if (onlyEvident) continue
    const quoted = leftOut.map(({ text }) => `"${redact(text, "postgres").trim()}"`).join(" or ")
    throw new CannotClean(
      `the connection's set-up does not give the same ${lost} again${quoted && ` without ${quoted}, which cannot be repeated`}`,
      "define each temporary object in a statement of its own, which changes nothing else and is the same each time"
    )
  }
}
