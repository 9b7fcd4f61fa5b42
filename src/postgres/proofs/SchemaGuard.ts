// A guard is a statement that says whether a proof still holds. It follows the proved statement, whose locks have by then
// brought this session the news of any change.
//
// PostgreSQL analyses a prepared statement again whenever a table that it mentions may have changed, and it fixes 'now'
// as it does so. So `'now' = now()` is true in just that transaction, and only then does the guard read the tables'
// definitions. As a rule it finds them unchanged, since VACUUM and ANALYZE cause this too.
import pg from "pg"
import { toParameter } from "../compat/internals.js"
import { parse } from "../protocol/messages.js"
import { FIRST_USER_ID } from "./catalog.js"
import type { Reach } from "./Reach.js"

export const SCHEMA_CHANGED = "effect-connection-pool: harmless; the schema has changed, so a read runs again"

/** What a guard answers, if not NULL. */
export const Verdict = { checkedAgain: "0", changed: "1" } as const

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
  // A plan has the policies that applied when it was made, even after a role has lost a membership or BYPASSRLS.
  const rights = [
    ...[...secured.tables].map((id) => `row_security_active(${id}::oid)`),
    ...[...secured.roles].map((id) => `pg_has_role(${id}::oid, 'USAGE')`)
  ]
  if (rights.length > 0) parts.push(`ARRAY[${rights.sort().join(", ")}]`)
  if (functions.size > 0) parts.push(versions("proc", byName("proname", functions)))
  if (types.size > 0) parts.push(versions("type", byName("typname", types)))
  // TRUNCATE gives a table's row a new version, so these are told apart by their ids.
  if (relations.size > 0)
    parts.push(`ARRAY(SELECT oid FROM pg_catalog.pg_class WHERE ${byName("relname", relations)} ORDER BY oid)`)
  return `concat(${parts.join(", ")})`
}

const definitionsSql = (ids: ReadonlyArray<number>): string => {
  const owners = {
    attrdef: "adrelid",
    constraint: "conrelid",
    policy: "polrelid",
    rewrite: "ev_class",
    statistic_ext: "stxrelid",
    trigger: "tgrelid"
  }
  const parts = [
    `ARRAY(SELECT (relnamespace::regnamespace, relname, relkind, relispartition, relrowsecurity, relforcerowsecurity)
      FROM pg_catalog.pg_class WHERE oid = ANY (r) ORDER BY oid)`,
    versions("attribute", "attrelid = ANY (r)", "attrelid, attnum"),
    versions("index", "indrelid = ANY (r)", "indexrelid"),
    versions("inherits", "inhparent = ANY (r)", "inhrelid, inhparent"),
    ...Object.entries(owners).map(([catalog, owner]) => versions(catalog, `${owner} = ANY (r)`)),
    versions("operator", USERS_OWN),
    versions("opclass", USERS_OWN)
  ]
  return `hashtextextended(concat(${parts.join(", ")}), 0)::text::tsquery FROM (SELECT '{${ids.join(",")}}'::oid[] r) t`
}

/** `question` reads what the guard has to expect. `text` makes the guard from the answer, with a place for its alarm. */
export const draftGuard = (
  reach: Reach,
  parsedRelations: ReadonlyArray<string>
): { readonly question: string; readonly text: (names: string, definitions: string) => GuardText } => {
  const ids = [...reach.relations.keys()].sort((a, b) => a - b)
  const names = namesSql(reach, parsedRelations)
  // `ts_rewrite` is here because it runs a query that is given as text. A subquery would be set up on every run.
  const query = `SELECT 'a'::tsquery, ${definitionsSql(ids).replace(/\s+/g, " ")}`
  const definitions = `ts_rewrite('a', $$${query}$$)::text`
  // In any other isolation the guard would see the catalog as it was before the statement waited for its locks.
  const isCurrent = "current_setting('transaction_isolation') = 'read committed'"
  return {
    question: `SELECT ${names}, ${definitions}`,
    text: (expectedNames, expectedDefinitions) => (alarm) =>
      `SELECT /* effect-connection-pool: has the schema changed? */ CASE` +
      ` WHEN NOT (${isCurrent} AND ${names} = ${pg.escapeLiteral(expectedNames)}) THEN ${alarm}` +
      ` WHEN 'now'::timestamptz <> now() THEN NULL` +
      ` WHEN ${definitions} = ${pg.escapeLiteral(expectedDefinitions)} THEN ${Verdict.checkedAgain} ELSE ${alarm} END` +
      ` WHERE ARRAY[${ids.map((id) => `'${id}'::regclass`).join(", ")}]::regclass[] IS NOT NULL`
  }
}

export type GuardText = (alarm: string) => string

/** A statement that a connection may keep prepared, for as long as its guard holds. */
export interface Preparable {
  /** For the unnamed statement. */
  readonly parse: Buffer
  /** Its SQL, if it is a read that leaves its parameters' types to the server. */
  readonly text?: string | undefined
  readonly guard: SchemaGuard
}

/** Statements that reach the same objects have the same guard. */
export class SchemaGuard {
  /** False for good, once any connection has seen a change. */
  holds = true
  /** Answers with a `Verdict`. */
  readonly reporting: Preparable
  /** Fails at a change, so that the server undoes whatever a read has done that is no longer harmless. */
  readonly failing: Preparable

  constructor(text: GuardText) {
    this.reporting = { parse: parse("", text(Verdict.changed)), guard: this }
    // `concat` keeps the planner from raising the error early.
    this.failing = { parse: parse("", text(`concat('${SCHEMA_CHANGED}')::int`)), guard: this }
  }
}
