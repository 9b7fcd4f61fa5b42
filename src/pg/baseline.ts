import { Effect } from "effect"
import { chooseRepeats } from "../driver/setUp.js"
import type { Run, Statement } from "../driver/Wire.js"
import type { Classify } from "../sqltext/classify.js"
import { USERS_OWN } from "./Catalog.js"
import type { Cleaner } from "./Cleaner.js"
import { type Step, step } from "./Packets.js"

const DOTTED = String.raw`[A-Za-z_][\w$]*(?:\.[A-Za-z_][\w$]*)+`

// No view lists custom settings such as app.tenant, so every name that could be one is tried.
const snapshotSql = String.raw`SELECT
  (SELECT pg_catalog.json_object_agg(name, value) FROM (
    SELECT name, pg_catalog.current_setting(name, true) AS value FROM (
      SELECT name FROM pg_catalog.pg_settings
        WHERE source = 'session' AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')
      UNION SELECT pg_catalog.unnest($1::text[])
      UNION SELECT (pg_catalog.regexp_matches(prosrc, $2, 'g'))[1] FROM pg_catalog.pg_proc
        WHERE ${USERS_OWN} AND ($3 OR EXISTS (SELECT FROM pg_catalog.pg_event_trigger WHERE evtevent = 'login'))
          AND prosrc ~* E'set_config|\\mset\\M'
    ) names) settings WHERE value IS NOT NULL),
  (SELECT pg_catalog.json_agg(channel ORDER BY channel) FROM pg_catalog.pg_listening_channels() channel),
  CASE WHEN $3 THEN (SELECT pg_catalog.string_agg(mark, ' ' ORDER BY mark) FROM (
    SELECT relname::text AS mark FROM pg_catalog.pg_class WHERE relnamespace = pg_catalog.pg_my_temp_schema()
    UNION ALL SELECT name FROM pg_catalog.pg_prepared_statements WHERE from_sql
    UNION ALL SELECT 'a lock' FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()
  ) marks) END`

interface Snapshot {
  readonly settings: Readonly<Record<string, string>>
  readonly channels: ReadonlyArray<string>
  /** Stands for its temporary tables, prepared statements and locks. */
  readonly marks: string | null | undefined
}

const takeSnapshot = (run: Run, setUp: ReadonlyArray<Statement>): Effect.Effect<Snapshot, unknown> => {
  const mentioned = setUp.flatMap(({ text, values = [] }) =>
    [text, ...values.filter((value) => typeof value === "string")].flatMap(
      (source) => source.replaceAll('"', "").match(new RegExp(DOTTED, "g")) ?? []
    )
  )
  const names = ["role", ...(setUp.length > 0 ? ["session_authorization"] : []), ...new Set(mentioned)]
  return Effect.map(run({ text: snapshotSql, values: [names, DOTTED, setUp.length > 0], pins: true }), ([row]) => ({
    settings: JSON.parse(row![0]!) as Record<string, string>,
    channels: JSON.parse(row![1] ?? "[]") as Array<string>,
    marks: row![2]
  }))
}

/** A role may lack the right to set what was set before it was taken. */
const order = (name: string): number => (name === "session_authorization" ? -1 : name === "role" ? 1 : 0)

const restoring = (wanted: Snapshot["settings"], present: Snapshot["settings"]): Array<Step> => {
  const changes = Object.entries(wanted).filter(([name, value]) => value !== present[name])
  if (changes.length === 0) return []
  const json = JSON.stringify(Object.fromEntries(changes.sort(([a], [b]) => order(a) - order(b))))
  return [step("SELECT pg_catalog.set_config(key, value, false) FROM pg_catalog.json_each_text($1)", [json])]
}

/** Keeps what a new session came with and a reset would undo: a pooler's settings, or a login trigger's. */
export const keepGiven = (run: Run, cleaner: Cleaner): Effect.Effect<void, unknown> =>
  takeSnapshot(run, []).pipe(
    Effect.map(({ settings }) => cleaner.restoreWith(restoring(settings, { role: "none" }), [], false)),
    // A server that merely speaks the protocol may lack these catalogs.
    Effect.catchIf(
      (error) => (error as { reason?: string }).reason === "rejected",
      () => Effect.void
    )
  )

/** Has every cleaning bring back what `setUp` has left in the session. Gives the channels that it listens on. */
export const keepSetUp = (
  run: Run,
  cleaner: Cleaner,
  setUp: ReadonlyArray<Statement>,
  classify: Classify
): Effect.Effect<ReadonlyArray<string>, unknown> =>
  Effect.gen(function* () {
    const wanted = yield* takeSnapshot(run, setUp)
    const prepares = setUp.some(({ text }) => classify(text).prepares)
    const repeats = yield* chooseRepeats(setUp, {
      syntax: "postgres",
      classify,
      clean: Effect.sync(() => (cleaner.restoreWith(undefined, [], true), cleaner.owe())),
      attempt: (statement, readOnly) => run({ ...statement, readOnly, pins: true }),
      isRestored: Effect.map(
        takeSnapshot(run, setUp),
        ({ marks, channels }) => marks === wanted.marks && channels.join() === wanted.channels.join()
      )
    })
    const { settings } = yield* takeSnapshot(run, setUp)
    const steps = [...repeats.map(({ text, values }) => step(text, values)), ...restoring(wanted.settings, settings)]
    cleaner.restoreWith(undefined, steps, prepares)
    return wanted.channels
  })
