import pg from "pg"
import { CannotClean } from "../session/CannotClean.js"
import type { Link, Run, Statement, TextRow, WireContext } from "../session/Wire.js"
import type { Classify } from "../sqltext/classify.js"
import { redact } from "../sqltext/redact.js"
import { split } from "../sqltext/split.js"
import type { Question } from "./askEach.js"
import type { Cleaner, SetUpSteps } from "./Cleaner.js"
import { step } from "./Packets.js"
import { chooseRepeats } from "./repeats.js"

/** Objects that users have made, as opposed to those that come with the server. */
const USERS_OWN = "oid > 16383"
const DOTTED = String.raw`[A-Za-z_][\w$]*(?:\.[A-Za-z_][\w$]*)+`

/** Code that sets a setting whose name is only known when it runs. Both regex engines read this. */
const COMPUTED_NAME = String.raw`set_config\s*\((?!\s*('[\w.]+'|\$\d+)(::\w+)?\s*,)|execute\s+(format\s*\(\s*)?'set\s+(session\s+)?[\w."]*[%']`

// No view lists custom settings such as app.tenant, so every name that could be one is tried.
const snapshotSql = String.raw`WITH setters AS (
    SELECT prosrc FROM pg_catalog.pg_proc
    WHERE ${USERS_OWN} AND ($3 OR EXISTS (SELECT FROM pg_catalog.pg_event_trigger WHERE evtevent = 'login'))
      AND prosrc ~* E'set_config|\\mset\\M')
  SELECT
  (SELECT pg_catalog.json_object_agg(name, value) FROM (
    SELECT name, pg_catalog.current_setting(name, true) AS value FROM (
      SELECT name FROM pg_catalog.pg_settings
        WHERE source = 'session' AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')
      UNION SELECT pg_catalog.unnest($1::text[])
      UNION SELECT (pg_catalog.regexp_matches(prosrc, $2, 'g'))[1] FROM setters
    ) names) settings WHERE value IS NOT NULL),
  (SELECT pg_catalog.json_agg(channel) FROM pg_catalog.pg_listening_channels() channel),
  (SELECT pg_catalog.json_agg(pg_catalog.concat('lock', CASE mode WHEN 'ShareLock' THEN '_shared' END, '(', CASE objsubid
      WHEN 1 THEN pg_catalog.quote_literal(classid::int8 << 32 | objid::int8) || '::int8'
      ELSE pg_catalog.format('%L::int4, %L::int4', classid::int4, objid::int4) END, ')'))
    FROM pg_catalog.pg_locks WHERE $3 AND locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()),
  (SELECT pg_catalog.string_agg(name, ' ' ORDER BY name) FROM (
    SELECT pg_catalog.concat(relname, relacl) AS name FROM pg_catalog.pg_class WHERE relnamespace = pg_catalog.pg_my_temp_schema()
    UNION ALL SELECT pg_catalog.concat(proname, proacl) FROM pg_catalog.pg_proc WHERE pronamespace = pg_catalog.pg_my_temp_schema()
    UNION ALL SELECT name FROM pg_catalog.pg_cursors WHERE is_holdable
    UNION ALL SELECT name FROM pg_catalog.pg_prepared_statements WHERE from_sql
  ) objects WHERE $3),
  EXISTS (SELECT FROM setters WHERE prosrc ~* $4 OR prosrc ~* E'set_config\\s*\\(\\s*\\$')`

interface Snapshot {
  readonly settings: Readonly<Record<string, string>>
  readonly channels: ReadonlyArray<string>
  /** For each, the end of the call that takes it, such as `lock_shared('7'::int8)`. */
  readonly locks: ReadonlyArray<string>
  /** The names and rights of its temporary objects, cursors and prepared statements. */
  readonly objects: string | null
  readonly routinesComputeNames: boolean
}

const snapshotAfter = (setUp: ReadonlyArray<Statement>): Question => {
  const mentioned = setUp.flatMap(({ text, values = [] }) =>
    [text, ...values.filter((value) => typeof value === "string")].flatMap(
      (source) => source.replaceAll('"', "").match(new RegExp(DOTTED, "g")) ?? []
    )
  )
  const names = ["role", ...(setUp.length > 0 ? ["session_authorization"] : []), ...new Set(mentioned)]
  return { text: snapshotSql, values: [names, DOTTED, setUp.length > 0, COMPUTED_NAME], columns: 5 }
}

export const NEW_SESSION = snapshotAfter([])

const readSnapshot = ([settings, channels, locks, objects, computes]: TextRow): Snapshot => ({
  settings: JSON.parse(settings!) as Record<string, string>,
  channels: JSON.parse(channels ?? "[]") as Array<string>,
  locks: JSON.parse(locks ?? "[]") as Array<string>,
  objects: objects!,
  routinesComputeNames: computes === "t"
})

const takeSnapshot = async (run: Run, setUp: ReadonlyArray<Statement>): Promise<Snapshot> =>
  readSnapshot((await run({ ...snapshotAfter(setUp), pins: true }))[0]!)

/** A user or role may lack the right to set what was set before it was taken. */
const order = (name: string): number => (name === "session_authorization" ? 1 : name === "role" ? 2 : 0)

const toRestore = (wanted: Snapshot["settings"], present: Snapshot["settings"]): string | undefined => {
  const changes = Object.entries(wanted).filter(([name, value]) => value !== present[name])
  changes.sort(([a], [b]) => order(a) - order(b))
  return changes.length > 0 ? JSON.stringify(Object.fromEntries(changes)) : undefined
}

/** What a new session came with and a reset would undo, as JSON for `Cleaner.keepGiven`. */
export interface Given {
  /** All of it, such as the settings of a login trigger. */
  readonly ofOwnSession: string | undefined
  /** Behind a transaction pooler the rest may be any client's. This is what the pooler reported to us at login. */
  readonly ofSharedSession: string | undefined
  /** The names of that rest. */
  readonly unexplained: ReadonlyArray<string>
}

/** `answer` is the one to `NEW_SESSION`. */
export const readGiven = async (
  run: Run,
  answer: TextRow | undefined,
  reported: Snapshot["settings"]
): Promise<Given> => {
  const { role = "none", ...settings } = answer ? readSnapshot(answer).settings : {}
  // The role that a reset returns to can come from the user's defaults or from start-up options.
  const [[usualRole] = []] = role === "none" ? [[role]] : await run({ text: "SELECT set_config('role', NULL, true)" })
  const all = role === usualRole ? settings : { ...settings, role }
  const names = Object.keys(all)
  const ours = Object.fromEntries(Object.entries(reported).filter(([name]) => names.includes(name)))
  return {
    ofOwnSession: toRestore(all, {}),
    ofSharedSession: toRestore(ours, {}),
    unexplained: names.filter((name) => !(name in ours))
  }
}

export const describeUnexplained = (names: ReadonlyArray<string>): string =>
  `A session of the transaction pooler came with settings that this pool did not make (${names.join(", ")}). ` +
  "Any client may have left them, so they are reset. If they come from the pooler's connect_query or from a login " +
  "trigger, move them to onConnect or to ALTER ROLE … SET."

/** The set-up's locks are held for the transaction while the session's are released, so no rival can slip in. */
const keepingLocks = (locks: ReadonlyArray<string>): Pick<SetUpSteps, "before" | "after"> => {
  const calls = (kind: string): string => locks.map((lock) => `pg_catalog.pg_try_advisory_${kind}${lock}`).join(" AND ")
  // It fails if a borrower has given one up and a rival has it now.
  return locks.length === 0
    ? { before: [], after: [] }
    : { before: [step(`SELECT ${calls("xact_")}`)], after: [step(`SELECT 1 / (${calls("")})::int`)] }
}

const HAS_CHANGED_DATA = `SELECT EXISTS (SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_class ON oid = relation
  WHERE pid = pg_catalog.pg_backend_pid() AND mode = 'RowExclusiveLock'
    AND relkind IN ('r', 'p', 'f') AND relpersistence <> 't' AND ${USERS_OWN})`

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
    if (reaches === "t") found.add(text)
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
  const isRestored = async (): Promise<boolean> => (await takeSnapshot(run, setUp)).objects === wanted.objects
  let writer: Statement | undefined
  const attempt = async (statement: Statement, readOnly: boolean): Promise<unknown> => {
    if (readOnly) return run({ ...statement, readOnly, pins: true })
    if (await runWithoutChangingData(run, statement)) return
    writer = statement
    throw new Error("it changes data")
  }
  const repeats =
    wanted.objects === null && computing.size === 0 && !setUp.some(({ text }) => computesName(text))
      ? (clean(), [])
      : await chooseRepeats(setUp, {
          classify,
          clean,
          mayBeNeeded: computesName,
          attempt,
          isRestored
        })
  if (writer && !(await isRestored())) throw cannotRepeat(writer, "leaves a temporary table or the like")
  for (const { text } of repeats) computing.delete(text)
  for (const text of computing) throw cannotRepeat({ text }, "makes settings whose names the pool cannot know")
  const { settings } = await takeSnapshot(run, setUp)
  // A table that they read may be locked, and the borrower behind them must not wait for that.
  const deadline =
    repeats.length > 0 && resetTimeout < 2 ** 31 ? [step(`SET LOCAL lock_timeout = ${Math.ceil(resetTimeout)}`)] : []
  cleaner.keepSetUp({
    before: locks.before,
    after: [
      ...locks.after,
      ...wanted.channels.map((channel) => step(`LISTEN ${pg.escapeIdentifier(channel)}`)),
      ...deadline,
      ...repeats.map(({ text, values }) => step(text, values)),
      ...(repeats.length > 0 ? [CHECK_NO_CHANGE] : [])
    ],
    settings: toRestore(wanted.settings, settings),
    prepares: setUp.some(({ text }) => classify(text).prepares)
  })
  return wanted.channels
}
