// A guard is a statement that says whether a proof still holds. It follows the proved statement, whose locks have by then
// brought this session the news of any change.
//
// PostgreSQL analyses a prepared statement again whenever a table that it mentions may have changed, and it fixes 'now'
// as it does so. So `'now' = now()` is true in just that transaction, and only then does the guard read the tables'
// definitions. As a rule it finds them unchanged, since VACUUM and ANALYZE cause this too.
import pg from "pg"
import { toParameter } from "../compat/internals.js"
import { FIRST_USER_ID } from "./catalog.js"
import type { Reach } from "./Reach.js"

export const SCHEMA_CHANGED = "effect-connection-pool: harmless; the schema has changed, so a read runs again"

/** The planner may read a table of fewer pages from end to end, rather than by its key. */
const SMALL_TABLE_PAGES = 10

/** What a guard answers at a change. It answers NULL if it has not been analysed again, and otherwise a number of pages. */
export const CHANGED = -1

export interface GuardSql {
  /** Answers `CHANGED` at a change. */
  readonly reporting: string
  /** Fails at a change, so that the server undoes whatever a read has done that is no longer harmless. */
  readonly failing: string
  /** Answers only whether each name means what it did, or NULL where it cannot tell. */
  readonly ofNames: string
}

const USERS_OWN = `oid >= ${FIRST_USER_ID}`

/** Each change of a catalog's row gives it a new `xmin`. */
const versions = (catalog: string, where: string, order = "oid"): string =>
  `ARRAY(SELECT xmin FROM pg_catalog.pg_${catalog} WHERE ${where} ORDER BY ${order})`

const byName = (column: string, names: ReadonlySet<string>): string =>
  `${column} = ANY (${pg.escapeLiteral(toParameter([...names].sort()) as string)}) AND ${USERS_OWN}`

/** What no new analysis would show, and so is read each time: what each name means, and whether a function has changed. */
const namesSql = ({ watched, secured }: Reach, parsed: ReadonlyArray<string>): string => {
  const { functions, relations, types } = watched
  const lookUp = (name: string): string => `to_regclass(${pg.escapeLiteral(pg.escapeIdentifier(name))})`
  const parts = [`ARRAY[${parsed.toSorted().map(lookUp).join(", ")}]::oid[]`, versions("cast", USERS_OWN)]
  // A plan keeps the rights with which it was made, even after a role has lost a membership or BYPASSRLS.
  const rights = [
    ...[...secured.tables].map((id) => `row_security_active(${id}::oid)`),
    ...[...secured.roles].map((id) => `pg_has_role(${id}::oid, 'USAGE')`),
    ...[...secured.schemas].map((id) => `has_schema_privilege(${id}::oid, 'USAGE')`),
    ...[...secured.functions].map((id) => `has_function_privilege(${id}::oid, 'EXECUTE')`)
  ]
  if (rights.length > 0) parts.push(`ARRAY[${rights.sort().join(", ")}]`)
  // Each is in the order of its index by name, so that nothing has to be sorted.
  if (functions.size > 0)
    parts.push(versions("proc", byName("proname", functions), "proname, proargtypes, pronamespace"))
  if (types.size > 0) parts.push(versions("type", byName("typname", types), "typname, typnamespace"))
  // TRUNCATE gives a table's row a new version, so these are told apart by their ids.
  if (relations.size > 0)
    parts.push(
      `ARRAY(SELECT oid FROM pg_catalog.pg_class WHERE ${byName("relname", relations)} ORDER BY relname, relnamespace)`
    )
  return `concat(${parts.join(", ")})`
}

/** For rows that a REINDEX or TRUNCATE rewrites with no change to these columns. */
const contents = (catalog: string, columns: string, where: string): string =>
  `ARRAY(SELECT DISTINCT (${columns})::text FROM pg_catalog.pg_${catalog} WHERE ${where} ORDER BY 1)`

const definitionsSql = (ids: ReadonlyArray<number>): string => {
  const owners = { attrdef: "adrelid", policy: "polrelid", rewrite: "ev_class", statistic_ext: "stxrelid" }
  const table = "oid, relnamespace::regnamespace, relname, relkind, relispartition, relrowsecurity, relforcerowsecurity"
  const parts = [
    contents("class", table, "oid = ANY (r)"),
    contents("index", "indrelid, indkey, indisunique, indexprs, indpred", "indrelid = ANY (r)"),
    contents("trigger", "oid, tgfoid, tgqual, tgdeferrable", "tgrelid = ANY (r)"),
    versions("constraint", "conrelid = ANY (r) AND contype = 'c'"),
    versions("attribute", "attrelid = ANY (r)", "attrelid, attnum"),
    versions("inherits", "inhparent = ANY (r)", "inhrelid, inhparent"),
    ...Object.entries(owners).map(([catalog, owner]) => versions(catalog, `${owner} = ANY (r)`)),
    versions("operator", USERS_OWN),
    versions("opclass", USERS_OWN)
  ]
  const hash = `hashtextextended(concat(${parts.join(", ")}), 0)::text::tsquery`
  // `ts_rewrite` is here because it runs a query that is given as text. A subquery would be set up on every run.
  return `ts_rewrite('a', $$SELECT 'a'::tsquery, ${hash} FROM (SELECT '{${ids.join(",")}}'::oid[] r) t$$)::text`
}

const COMMENT = "/* effect-connection-pool: has the schema changed? */"
/** In any other isolation a guard would see the catalog as it was before the statement waited for its locks. */
const IS_CURRENT = "current_setting('transaction_isolation') = 'read committed'"

export interface GuardDraft {
  /** Gives the two arguments of `complete`, and the pages of the smallest table. */
  readonly question: string
  readonly complete: (expectedNames: string, expectedDefinitions: string) => GuardSql
}

/** `parsed` are the relations that the server has locked to parse the statement. */
export const draftGuard = (reach: Reach, parsed: ReadonlyArray<number>): GuardDraft => {
  const ids = [...reach.relations.keys()].sort((a, b) => a - b)
  const names = namesSql(reach, [...new Set(parsed.flatMap((id) => reach.relations.get(id) ?? []))])
  const definitions = definitionsSql(ids)
  const sizes = ids
    .filter((id) => parsed.includes(id) && !reach.views.has(id))
    .map((id) => `pg_relation_size(${id}) / 8192`)
  const pages = `least(${[SMALL_TABLE_PAGES, ...sizes].join(", ")})`
  const mentions = `ARRAY[${ids.map((id) => `'${id}'::regclass`).join(", ")}]::regclass[] IS NOT NULL`

  const complete = (expectedNames: string, expectedDefinitions: string): GuardSql => {
    const sameNames = `${names} = ${pg.escapeLiteral(expectedNames)}`
    const guard = (unchanged: string | number, changed: string | number): string =>
      `SELECT ${COMMENT} CASE WHEN NOT (${IS_CURRENT} AND ${sameNames}) THEN ${changed}` +
      ` WHEN 'now'::timestamptz <> now() THEN NULL` +
      ` WHEN ${definitions} = ${pg.escapeLiteral(expectedDefinitions)} THEN ${unchanged} ELSE ${changed} END WHERE ${mentions}`
    return {
      // It may follow a COMMIT, where it should wait for no lock, so it does not ask for sizes.
      reporting: guard(SMALL_TABLE_PAGES, CHANGED),
      // `concat` keeps the planner from raising the error early.
      failing: guard(pages, `concat('${SCHEMA_CHANGED}')::int`),
      ofNames: `SELECT ${COMMENT} CASE WHEN ${IS_CURRENT} THEN ${sameNames} END`
    }
  }
  return { question: `SELECT ${names}, ${definitions}, ${pages}`, complete }
}
