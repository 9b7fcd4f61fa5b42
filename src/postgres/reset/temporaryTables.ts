// The rows of a set-up's temporary tables come back by value, so it does not matter what put them there.
import { MOST_KEPT_BYTES, tooLargeToKeep } from "../../session/CannotClean.js"
import type { Run, Statement, TextRow } from "../../session/Wire.js"

/** Under these, every value and name is written in a form that reads back the same. They last for one transaction. */
const PORTABLE_TEXT: Statement = {
  text: `SELECT pg_catalog.set_config(name, value, true) FROM (VALUES ('search_path', 'pg_catalog'), ('DateStyle', 'ISO, MDY'),
    ('IntervalStyle', 'postgres'), ('TimeZone', 'UTC'), ('extra_float_digits', '3'), ('bytea_output', 'hex'),
    ('lc_monetary', 'C'), ('xmloption', 'content'), ('array_nulls', 'on'), ('quote_all_identifiers', 'off'),
    ('standard_conforming_strings', 'on'), ('row_security', 'off')) it (name, value)`
}

/** One line for each temporary object and each of its parts, in the server's own words. */
const DEFINITIONS = String.raw`WITH relations AS (SELECT * FROM pg_class WHERE relnamespace = pg_my_temp_schema())
  SELECT name, regexp_replace(definition, 'pg_temp_\d+', 'pg_temp', 'g') FROM (
    SELECT relname::text, concat_ws(' ', relkind, relowner, relacl, reloptions, relrowsecurity, relforcerowsecurity,
      pg_get_indexdef(oid), pg_get_expr(relpartbound, oid)) FROM relations
    UNION ALL SELECT relname || '.' || attname, concat_ws(' ', format_type(atttypid, atttypmod), attcollation, attnotnull,
      attidentity, attacl, pg_get_expr(adbin, adrelid)) FROM relations JOIN pg_attribute ON attrelid = relations.oid
      LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attnum > 0 AND NOT attisdropped
    UNION ALL SELECT relname, concat_ws(' ', seqtypid, seqstart, seqincrement, seqmin, seqmax, seqcycle)
      FROM relations JOIN pg_sequence ON seqrelid = relations.oid
    UNION ALL SELECT relname, inhparent::regclass::text FROM relations JOIN pg_inherits ON inhrelid = relations.oid
    UNION ALL SELECT relname, pg_get_ruledef(it.oid) FROM relations JOIN pg_rewrite it ON ev_class = relations.oid
    UNION ALL SELECT tgname, concat(tgenabled, pg_get_triggerdef(it.oid))
      FROM relations JOIN pg_trigger it ON tgrelid = relations.oid WHERE NOT tgisinternal
    UNION ALL SELECT polname, concat_ws(' ', polcmd, polroles, pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
      FROM relations JOIN pg_policy ON polrelid = relations.oid
    UNION ALL SELECT relname, concat(objsubid, description) FROM relations JOIN pg_description ON objoid = relations.oid
    UNION ALL SELECT conname, concat(pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint')) FROM pg_constraint WHERE connamespace = pg_my_temp_schema()
    UNION ALL SELECT proname, concat(proacl, prosrc) FROM pg_proc WHERE pronamespace = pg_my_temp_schema()
    UNION ALL SELECT typname, concat(typdefault, ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = it.oid ORDER BY enumsortorder))
      FROM pg_type it WHERE typnamespace = pg_my_temp_schema() AND typtype IN ('e', 'd')
    UNION ALL SELECT name, 'cursor' FROM pg_cursors WHERE is_holdable
    UNION ALL SELECT name, concat('prepared ', parameter_types) FROM pg_prepared_statements WHERE from_sql
  ) objects (name, definition)`

/** Tables and sequences, each with its owner, whether we may act as that owner, its stored columns and its triggers. */
const TABLES = `SELECT 'pg_temp.' || quote_ident(relname), relkind, pg_get_userbyid(relowner), pg_has_role(session_user, relowner, 'MEMBER'),
  (SELECT json_agg(ARRAY[quote_ident(attname), format_type(atttypid, atttypmod)] ORDER BY attnum) FROM pg_attribute it
    WHERE attrelid = relation.oid AND attnum > 0 AND NOT attisdropped AND coalesce(to_json(it) ->> 'attgenerated', '') = ''),
  (SELECT json_agg(ARRAY[quote_ident(tgname), CASE tgenabled WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' ELSE '' END])
    FROM pg_trigger WHERE tgrelid = relation.oid AND NOT tgisinternal AND tgenabled <> 'D'),
  reltuples > 0
  FROM pg_class relation WHERE relnamespace = pg_my_temp_schema() AND relkind IN ('r', 'S') ORDER BY oid`

interface Table {
  readonly name: string
  readonly isSequence: boolean
  readonly owner: string
  readonly isOurs: boolean
  readonly isAnalyzed: boolean
  readonly columns: ReadonlyArray<readonly [name: string, type: string]>
  readonly triggers: ReadonlyArray<readonly [name: string, mode: string]>
}

const readTable = ([name, kind, owner, isOurs, columns, triggers, isAnalyzed]: TextRow): Table => ({
  name: name!,
  isSequence: kind === "S",
  owner: owner!,
  isOurs: isOurs === "t",
  isAnalyzed: isAnalyzed === "t",
  columns: JSON.parse(columns ?? "[]") as Table["columns"],
  triggers: JSON.parse(triggers ?? "[]") as Table["triggers"]
})

const withPortableText = async <A>(run: Run, read: () => Promise<A>): Promise<A> => {
  await run({ text: "BEGIN", pins: true })
  try {
    await run(PORTABLE_TEXT)
    return await read()
  } finally {
    await run({ text: "ROLLBACK" })
  }
}

/** The session's temporary objects, held cursors and prepared statements: for each definition, the object's name. */
export type Definitions = ReadonlyMap<string, string>

export const readDefinitions = (run: Run): Promise<Definitions> =>
  withPortableText(run, async () => new Map((await run({ text: DEFINITIONS })).map((row) => [row.join(" "), row[0]!])))

const becoming = (role: string): Statement => ({ text: "SELECT set_config('role', $1, true)", values: [role] })

/** As JSON, with each value in its type's text. */
const readRows = async (run: Run, { name, columns }: Table, mostBytes: number): Promise<string> => {
  const values = columns.map(([column]) => `CASE num_nulls(${column}) WHEN 0 THEN concat(${column}) END`)
  const text = `SELECT CASE WHEN octet_length(rows) <= ${mostBytes} THEN rows END
    FROM (SELECT coalesce(json_agg(ARRAY[${values.join()}]::text[])::text, '[]') FROM ONLY ${name}) it (rows)`
  const rows = (await run({ text }))[0]![0]
  if (rows === null) throw tooLargeToKeep(name)
  return rows!
}

/** It takes its rows from the parameter `$place`. */
const inserting = ({ name, columns }: Table, place: number): string => {
  const list = columns.length > 0 ? `(${columns.map(([column]) => column).join()})` : ""
  const values = columns.map(([, type], index) => `(value ->> ${index})::${type}`)
  return `INSERT INTO ${name} ${list} OVERRIDING SYSTEM VALUE SELECT ${values.join()} FROM json_array_elements($${place})`
}

const refilling = (tables: ReadonlyArray<Table>, rows: ReadonlyArray<string>): Array<Statement> => {
  if (tables.length === 0) return []
  const forEachTrigger = (action: (mode: string) => string): Array<Statement> =>
    tables.flatMap(({ name, triggers }) =>
      triggers.map(([trigger, mode]) => ({ text: `ALTER TABLE ${name} ${action(mode)} TRIGGER ${trigger}` }))
    )
  // In one statement, so that foreign keys are checked only once all the rows are there.
  const inserts = tables.map((table, index) => `fill_${index} AS (${inserting(table, index + 1)})`)
  return [
    ...forEachTrigger(() => "DISABLE"),
    { text: "SET CONSTRAINTS ALL IMMEDIATE" },
    { text: `TRUNCATE ${tables.map(({ name }) => name).join()} CASCADE` },
    { text: `WITH ${inserts.join()} SELECT`, values: rows },
    ...forEachTrigger((mode) => `ENABLE ${mode}`),
    ...tables.filter(({ isAnalyzed }) => isAnalyzed).map(({ name }) => ({ text: `ANALYZE ${name}` }))
  ]
}

export interface Contents {
  /** Run in one transaction, these give the session's temporary tables and sequences the values that they have now. */
  readonly refill: ReadonlyArray<Statement>
  /** A table that this leaves out, because its owner is a role that we cannot take, such as a routine's definer. */
  readonly notOurs: string | undefined
}

export const readContents = (run: Run): Promise<Contents> =>
  withPortableText(run, async () => {
    const all = (await run({ text: TABLES })).map(readTable)
    const ours = all.filter(({ isOurs }) => isOurs)
    const refill: Array<Statement> = ours.length > 0 ? [{ text: "SET TRANSACTION READ WRITE" }, PORTABLE_TEXT] : []
    let bytesLeft = MOST_KEPT_BYTES
    for (const owner of new Set(ours.map(({ owner }) => owner))) {
      const owned = ours.filter((table) => table.owner === owner)
      await run(becoming(owner))
      const tables = owned.filter(({ isSequence }) => !isSequence)
      const rows: Array<string> = []
      for (const table of tables) {
        rows.push(await readRows(run, table, bytesLeft))
        bytesLeft -= Buffer.byteLength(rows.at(-1)!)
      }
      refill.push(becoming(owner), ...refilling(tables, rows))
      for (const { name } of owned.filter(({ isSequence }) => isSequence)) {
        // With a CACHE, last_value is the end of the values that the session has set aside.
        const text = `SELECT CASE WHEN is_called AND seqcache > 1 THEN nextval($1) - seqincrement ELSE last_value END, is_called
          FROM ${name}, pg_sequence WHERE seqrelid = $1::regclass`
        const [position] = await run({ text, values: [name] })
        refill.push({ text: "SELECT setval($1, $2, $3)", values: [name, ...position!] })
      }
    }
    return { refill, notOurs: all.find(({ isOurs }) => !isOurs)?.name }
  })
