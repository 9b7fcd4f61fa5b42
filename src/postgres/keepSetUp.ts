import pg from "pg"
import { CannotClean, type TemporaryState } from "../session/CannotClean.js"
import type { Link, Run, Statement, WireContext } from "../session/Wire.js"
import type { Classify } from "../sqltext/classify.js"
import { redact } from "../sqltext/redact.js"
import { split } from "../sqltext/split.js"
import { COMPUTED_NAME, takeSnapshot, toRestore, USERS_OWN } from "./baseline.js"
import type { Cleaner, SetUpSteps } from "./Cleaner.js"
import { BEGIN, COMMIT } from "./frame.js"
import { step } from "./Packets.js"
import { chooseRepeats, fromFirstWord, removedBy } from "./repeats.js"

/** The set-up's locks are held for the transaction while the session's are released, so no rival can slip in. */
const keepingLocks = (locks: ReadonlyArray<string>): Pick<SetUpSteps, "before" | "after"> => {
  const calls = (kind: string): string => locks.map((lock) => `pg_catalog.pg_try_advisory_${kind}${lock}`).join(" AND ")
  // It fails if a borrower has given one up and a rival has it now.
  return locks.length === 0
    ? { before: [], after: [] }
    : { before: [step(`SELECT ${calls("xact_")}`)], after: [step(`SELECT 1 / (${calls("")})::int`)] }
}

/** Whether this transaction has locked anything that is not temporary in order to change or drop it. */
const HAS_CHANGED_DATA = `SELECT EXISTS (SELECT FROM pg_catalog.pg_locks LEFT JOIN pg_catalog.pg_class ON oid = relation
  WHERE pid = pg_catalog.pg_backend_pid() AND mode NOT IN ('AccessShareLock', 'RowShareLock')
    AND (relation > 16383 OR relname = 'pg_largeobject') AND relpersistence IS DISTINCT FROM 't')`

/** These take the locks of the writes in their text, but do not run them. */
const onlyDefines = (text: string): boolean =>
  /^(prepare|create (or replace )?(function|procedure)) /.test(split(text, "postgres")?.[0]?.head ?? "")

/** Whether a text matches a pattern, or any routine does that it reaches by name: directly, or through views and triggers. */
const REACHES_CODE = `WITH RECURSIVE named (name, routine, view) AS (
    SELECT proname::text || '(', oid, NULL::oid FROM pg_catalog.pg_proc WHERE ${USERS_OWN}
    UNION ALL SELECT relname::text, tgfoid, NULL FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_class it ON it.oid = tgrelid
      WHERE NOT tgisinternal
    UNION ALL SELECT relname::text, NULL, oid FROM pg_catalog.pg_class WHERE relkind = 'v' AND ${USERS_OWN}
  ), reached (code) AS (
    SELECT $1::text COLLATE "C"
    UNION SELECT coalesce((SELECT prosrc FROM pg_catalog.pg_proc WHERE oid = routine), pg_catalog.pg_get_viewdef(view))
    FROM named, reached WHERE pg_catalog.strpos(pg_catalog.lower(code), pg_catalog.lower(name)) > 0
      AND (name LIKE '%(' OR pg_catalog.lower(name) = ANY (pg_catalog.regexp_split_to_array(pg_catalog.lower(code), '[^[:alnum:]_]+'))))
  SELECT pg_catalog.bool_or(code ~* $2) FROM reached`

/** The statements of a set-up that make settings whose names are known only when they run. */
const computingNames = async (run: Run, setUp: ReadonlyArray<Statement>, classify: Classify): Promise<Set<string>> => {
  const found = new Set<string>()
  for (const { text } of setUp.flatMap(({ text }) => split(text, "postgres") ?? [])) {
    if (!classify(text).isQuery && !classify(text).callsRoutine) continue
    const [[reaches] = []] = await run({ text: REACHES_CODE, values: [text, COMPUTED_NAME], pins: true })
    if (reaches === "t") found.add(fromFirstWord(text))
  }
  return found
}

const cannotRepeat = ({ text }: Statement, effect: string): Error =>
  new CannotClean(
    `"${redact(text, "postgres")}" in the connection's set-up ${effect}, and cannot be repeated without changing data`,
    "change the data in a statement of its own"
  )

/** A routine that changed no data in its trial may do so later. This fails the cleaning, which undoes that. */
const CHECK_NO_CHANGE = step(
  `SELECT ('a repeated statement of onConnect has changed data: ' || changed)::int
  FROM (${HAS_CHANGED_DATA}) it (changed) WHERE changed`
)

/** Runs a statement that may make temporary tables. If it changes stored data too, it is undone, and this gives false. */
const runWithoutChangingData = async (run: Run, statement: Statement): Promise<boolean> => {
  let isHarmless = false
  await run({ text: "BEGIN", pins: true })
  try {
    await run(statement)
    return (isHarmless = (await run({ text: HAS_CHANGED_DATA }))[0]![0] === "f")
  } finally {
    await run({ text: isHarmless ? "COMMIT" : "ROLLBACK" })
  }
}

const areTemporary = async (run: Run, names: ReadonlyArray<string>): Promise<boolean> => {
  const text = `SELECT pg_catalog.bool_and(relpersistence IS NOT DISTINCT FROM 't') FROM pg_catalog.unnest($1::text[]) name
    LEFT JOIN pg_catalog.pg_class ON oid = pg_catalog.to_regclass(name)`
  return (await run({ text, values: [names], pins: true }))[0]![0] === "t"
}

const TEMPORARY_TABLES = `SELECT pg_catalog.quote_ident(relname) FROM pg_catalog.pg_class
  WHERE relnamespace = pg_catalog.pg_my_temp_schema() AND relkind IN ('r', 'S') AND pg_catalog.has_table_privilege(oid, 'SELECT')`

const readTemporaryState = async (run: Run, setUp: ReadonlyArray<Statement>): Promise<TemporaryState> => {
  const state = new Map([["its temporary objects and prepared statements", (await takeSnapshot(run, setUp)).objects]])
  for (const [table] of await run({ text: TEMPORARY_TABLES, pins: true })) {
    // By column, so that one with a clock in it hides nothing in the others.
    const text = `SELECT field.key, pg_catalog.sum(pg_catalog.hashtext(field.value))
      FROM (TABLE pg_temp.${table}) it, pg_catalog.json_each_text(pg_catalog.row_to_json(it.*)) field GROUP BY 1`
    const [count] = (await run({ text: `SELECT pg_catalog.count(*) FROM pg_temp.${table}`, pins: true }))[0]!
    state.set(`the rows of ${table}`, count!)
    for (const [column, sum] of await run({ text, pins: true })) state.set(`the values of ${table}.${column}`, sum!)
  }
  return state
}

/** Has every cleaning bring back what `setUp` has left in the session. Gives the channels that it listens on. */
export const keepSetUp = async (
  run: Run,
  cleaner: Cleaner,
  setUp: ReadonlyArray<Statement>,
  { classify, resetTimeout }: WireContext,
  link: Link
): Promise<ReadonlyArray<string>> => {
  const wanted = await takeSnapshot(run, setUp)
  const locks = keepingLocks(link === "shared" ? [] : wanted.locks)
  const clean = (): void => (cleaner.keepSetUp({ ...locks, prepares: true }), cleaner.owe())
  const computing = wanted.routinesComputeNames ? await computingNames(run, setUp, classify) : new Set<string>()
  const computesName = (text: string): boolean =>
    computing.has(text) ||
    new RegExp(COMPUTED_NAME, "i").test(text) ||
    (wanted.routinesComputeNames && classify(text).callsRoutine)
  const attempt = async (statement: Statement, readOnly: boolean): Promise<unknown> => {
    const removed = removedBy(statement.text)
    const isSafe = removed.length > 0 ? await areTemporary(run, removed) : readOnly || onlyDefines(statement.text)
    if (isSafe) return run({ ...statement, readOnly, pins: true })
    if (removed.length > 0 || !(await runWithoutChangingData(run, statement))) throw new Error("it changes data")
  }
  const repeats =
    wanted.objects === null && computing.size === 0 && !setUp.some(({ text }) => computesName(text))
      ? (clean(), [])
      : await chooseRepeats(setUp, {
          classify,
          clean,
          mayBeNeeded: computesName,
          attempt,
          readState: () => readTemporaryState(run, setUp)
        })
  for (const { text } of repeats) computing.delete(text)
  for (const text of computing) throw cannotRepeat({ text }, "makes settings whose names the pool cannot know")
  const { settings } = await takeSnapshot(run, setUp)
  // A table that they read may be locked, and the borrower behind them must not wait for that.
  const deadline = resetTimeout < 2 ** 31 ? [step(`SET LOCAL lock_timeout = ${Math.ceil(resetTimeout)}`)] : []
  cleaner.keepSetUp({
    before: locks.before,
    after: [
      ...locks.after,
      ...wanted.channels.map((channel) => step(`LISTEN ${pg.escapeIdentifier(channel)}`)),
      // Each has a transaction of its own, so that the check sees its locks alone.
      ...repeats.flatMap(({ text, values }) => [
        COMMIT,
        BEGIN,
        ...deadline,
        step(text, values),
        ...(onlyDefines(text) || removedBy(text).length > 0 ? [] : [CHECK_NO_CHANGE])
      ])
    ],
    settings: toRestore(wanted.settings, settings),
    prepares: setUp.some(({ text }) => classify(text).prepares)
  })
  return wanted.channels
}
