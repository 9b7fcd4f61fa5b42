// What a session has that a cleaning would undo: when it is new, and after its set-up.
import type { Run, Statement, TextRow } from "../../session/Wire.js"
import type { Question } from "../connect/askEach.js"

/** Objects that users have made, as opposed to those that come with the server. */
export const USERS_OWN = "oid > 16383"
const DOTTED = String.raw`[A-Za-z_][\w$]*(?:\.[A-Za-z_][\w$]*)+`

/** Matches code that sets a setting whose name is known only when it runs. It is used in JavaScript and on the server. */
export const COMPUTED_NAME = String.raw`set_config\s*\((?!\s*('[\w.]+'|\$\d+)(::\w+)?\s*,)|execute\s+(format\s*\(\s*)?'set\s+(session\s+)?[\w."]*[%']`

/** A routine's code. One with a body in SQL's standard form has no source text. */
export const ROUTINE_CODE = "CASE prosrc WHEN '' THEN pg_catalog.pg_get_functiondef(oid) ELSE prosrc END"

/** All defaults, checks and policies, each as a parsed expression. Those of domains and of arguments have no table. */
export const TABLE_EXPRESSIONS = `(SELECT adrelid, adbin FROM pg_catalog.pg_attrdef
  UNION ALL SELECT conrelid, conbin FROM pg_catalog.pg_constraint WHERE contype = 'c'
  UNION ALL SELECT 0, typdefaultbin FROM pg_catalog.pg_type WHERE ${USERS_OWN}
  UNION ALL SELECT 0, proargdefaults FROM pg_catalog.pg_proc WHERE ${USERS_OWN}
  UNION ALL SELECT polrelid, polqual FROM pg_catalog.pg_policy
  UNION ALL SELECT polrelid, polwithcheck FROM pg_catalog.pg_policy) expressions (relation, expression)`

/** How a parsed expression shows a call of `set_config`. */
const CALLS_SET_CONFIG = "'%:funcid 2078 %'"

// No view lists custom settings such as app.tenant, so every name that could be one is tried.
const snapshotSql = String.raw`WITH setters AS (
    SELECT code FROM (SELECT ${ROUTINE_CODE} FROM pg_catalog.pg_proc
      WHERE ${USERS_OWN} AND ($3 OR EXISTS (SELECT FROM pg_catalog.pg_event_trigger WHERE evtevent = 'login'))
      OFFSET 0) routines (code) WHERE code ~* E'set_config|\\mset\\M'
    UNION ALL SELECT pg_catalog.pg_get_ruledef(oid) FROM pg_catalog.pg_rewrite
      WHERE $5 AND ${USERS_OWN} AND ev_action::text LIKE ${CALLS_SET_CONFIG}
    UNION ALL SELECT pg_catalog.pg_get_expr(expression, relation) FROM ${TABLE_EXPRESSIONS}
      WHERE $3 AND expression::text LIKE ${CALLS_SET_CONFIG})
  SELECT
  (SELECT pg_catalog.json_object_agg(name, value) FROM (
    SELECT name, pg_catalog.current_setting(name, true) AS value FROM (
      SELECT name FROM pg_catalog.pg_settings
        WHERE source = 'session' AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')
      UNION SELECT pg_catalog.unnest($1::text[])
      UNION SELECT (pg_catalog.regexp_matches(code, $2, 'g'))[1] FROM setters
    ) names) settings WHERE value IS NOT NULL),
  (SELECT pg_catalog.json_agg(channel) FROM pg_catalog.pg_listening_channels() channel),
  (SELECT pg_catalog.json_agg(pg_catalog.concat('lock', CASE mode WHEN 'ShareLock' THEN '_shared' END, '(', CASE objsubid
      WHEN 1 THEN pg_catalog.quote_literal(classid::int8 << 32 | objid::int8) || '::int8'
      ELSE pg_catalog.format('%L::int4, %L::int4', classid::int4, objid::int4) END, ')'))
    FROM pg_catalog.pg_locks WHERE $3 AND locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()),
  $3 AND (pg_catalog.pg_my_temp_schema() <> 0 OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable)
    OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql)),
  EXISTS (SELECT FROM setters WHERE code ~* $4 OR code ~* E'set_config\\s*\\(\\s*\\$')`

interface Snapshot {
  readonly settings: Readonly<Record<string, string>>
  readonly channels: ReadonlyArray<string>
  /** For each, the end of the call that takes it, such as `lock_shared('7'::int8)`. */
  readonly locks: ReadonlyArray<string>
  /** Temporary ones, held cursors or prepared statements. */
  readonly mayHaveObjects: boolean
  readonly routinesComputeNames: boolean
}

const snapshotAfter = (setUp: ReadonlyArray<Statement>, naming = setUp): Question => {
  const mentioned = naming.flatMap(({ text, values = [] }) =>
    [text, ...values.filter((value) => typeof value === "string")].flatMap(
      (source) => source.replaceAll('"', "").match(new RegExp(DOTTED, "g")) ?? []
    )
  )
  const names = ["role", ...(setUp.length > 0 ? ["session_authorization"] : []), ...new Set(mentioned)]
  // To look through every view is slow in a large database, and most set-ups read no table.
  const mayReachTables = setUp.some(({ text }) =>
    /\b(from|table|into|update|call|do|execute)\b|\b(?!set_config)\w+\s*\(/i.test(text)
  )
  return { text: snapshotSql, values: [names, DOTTED, setUp.length > 0, COMPUTED_NAME, mayReachTables], columns: 5 }
}

/** `atLogin` are the statements that a subclass of pg's Client has run in its `connect`. */
export const newSession = (atLogin: ReadonlyArray<Statement>): Question => snapshotAfter([], atLogin)

const readSnapshot = ([settings, channels, locks, objects, computes]: TextRow): Snapshot => ({
  settings: JSON.parse(settings!) as Record<string, string>,
  channels: JSON.parse(channels ?? "[]") as Array<string>,
  locks: JSON.parse(locks ?? "[]") as Array<string>,
  mayHaveObjects: objects === "t",
  routinesComputeNames: computes === "t"
})

export const takeSnapshot = async (run: Run, setUp: ReadonlyArray<Statement>): Promise<Snapshot> =>
  readSnapshot((await run({ ...snapshotAfter(setUp), pins: true }))[0]!)

/** The user and then the role come last, since they may lack the right to make the other settings. */
const order = (name: string): number => (name === "session_authorization" ? 1 : name === "role" ? 2 : 0)

export const toRestore = (wanted: Snapshot["settings"], present: Snapshot["settings"]): string | undefined => {
  const changes = Object.entries(wanted).filter(([name, value]) => value !== present[name])
  changes.sort(([a], [b]) => order(a) - order(b))
  return changes.length > 0 ? JSON.stringify(Object.fromEntries(changes)) : undefined
}

/** The settings that a new session came with and a reset would undo, as JSON for `Cleaner.keepGiven`. */
export interface Given {
  /** All of it, such as the settings of a login trigger. */
  readonly ofOwnSession: string | undefined
  /** Behind a transaction pooler, only what it reported at our login. Any other client may have left the rest. */
  readonly ofPooledSession: string | undefined
  /** The names of the settings that a pooler's session had beyond those. */
  readonly unexplained: ReadonlyArray<string>
}

/** `answer` is the one to `newSession`. */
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
    ofPooledSession: toRestore(ours, {}),
    unexplained: names.filter((name) => !(name in ours))
  }
}

export const describeUnexplained = (names: ReadonlyArray<string>): string =>
  `A session of the transaction pooler came with settings that this pool did not make (${names.join(", ")}). ` +
  "Any client may have left them, so they are reset. If they come from the pooler's connect_query or from a login " +
  "trigger, move them to onConnect or to ALTER ROLE … SET."
