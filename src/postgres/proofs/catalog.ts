// Asks the catalog what hangs on a set of objects. Each answer names further objects, by their ids.
import type { TextRow } from "../../session/Wire.js"
import { toParameter } from "../compat/internals.js"
import { type Step, step } from "../protocol/Request.js"

/** The ids below this belong to PostgreSQL itself. */
export const FIRST_USER_ID = 16_384

/** With a schema for each tenant, one name can stand for thousands of objects. A proof that gets this many gives up. */
export const MOST_ROWS = 400

export type Rows = Array<TextRow>

/** A step that adds its rows to `rows`. */
export const asking = (rows: Rows, text: string, ...values: ReadonlyArray<unknown>): Step => ({
  ...step(text, values.map(toParameter)),
  onRow: (row) => void rows.push(row)
})

const all = (columns: string, from: string): string =>
  `(SELECT string_agg(concat_ws(' ', ${columns}), ' ') FROM pg_catalog.${from})`

const cascades = "tgfoid::regproc::text ~ 'RI_FKey_(cascade|set)'"

/**
 * For each table or view: whether it can be proved at all; what reading it reaches; whether a write can be proved;
 * what a write reaches; the tables that a write goes on to; whether it has an identity column;
 * whether it is a view; and, if it has row-level security, the roles that its policies are for.
 */
export const RELATIONS = `SELECT c.oid, relname, relkind <> 'f' AND relpersistence <> 't',
    concat_ws(' ', reltype,
      ${all("ev_action", "pg_rewrite WHERE ev_class = c.oid AND relkind = 'v'")},
      ${all("polqual, polwithcheck", "pg_policy WHERE polrelid = c.oid")},
      ${all("conbin", "pg_constraint WHERE conrelid = c.oid")},
      ${all("indexprs, indpred", "pg_index WHERE indrelid = c.oid")},
      ${all("to_jsonb(s) ->> 'stxexprs'", "pg_statistic_ext s WHERE stxrelid = c.oid")},
      ${all("partexprs", "pg_partitioned_table WHERE partrelid = c.oid")},
      ${all("atttypid", "pg_attribute WHERE attrelid = c.oid")},
      ${all("inhrelid", "pg_inherits WHERE inhparent = c.oid")}),
    NOT EXISTS (SELECT FROM pg_catalog.pg_rewrite WHERE ev_class = c.oid AND ev_type <> '1')
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND tgdeferrable AND NOT tgisinternal),
    concat_ws(' ',
      ${all("adbin", "pg_attrdef WHERE adrelid = c.oid")},
      ${all("tgconstrrelid, tgqual, tgfoid", "pg_trigger WHERE tgrelid = c.oid")},
      ${all("inhparent", "pg_inherits WHERE inhrelid = c.oid AND relispartition")}),
    concat_ws(' ',
      ${all("ev_action", "pg_rewrite WHERE ev_class = c.oid AND relkind = 'v'")},
      ${all("tgconstrrelid", `pg_trigger WHERE tgrelid = c.oid AND ${cascades}`)},
      ${all("inhrelid", "pg_inherits WHERE inhparent = c.oid")}),
    EXISTS (SELECT FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attidentity <> ''), relkind = 'v',
    CASE WHEN relrowsecurity THEN concat(${all("polroles", "pg_policy WHERE polrelid = c.oid")}) END
  FROM pg_catalog.pg_class c WHERE relkind NOT IN ('i', 'I') AND (c.oid = ANY ($1::oid[]) OR relname = ANY ($2::name[]))
  LIMIT ${MOST_ROWS}`

const aggregateParts = ["trans", "final", "combine", "serial", "deserial", "mtrans", "minvtrans", "mfinal"]

/** For each function: its name, language, volatility and source, and what its types, defaults and parsed body reach. */
export const FUNCTIONS = `SELECT p.oid, proname, CASE prokind WHEN 'a' THEN 'aggregate' ELSE lanname END, provolatile, prosrc,
    CASE WHEN p.oid >= ${FIRST_USER_ID} THEN concat_ws(' ',
      prorettype, proargtypes, proallargtypes, proargdefaults, to_jsonb(p) ->> 'prosqlbody',
      ${all(aggregateParts.map((part) => `':funcid', agg${part}fn::oid`).join(", "), "pg_aggregate WHERE aggfnoid = p.oid")}) END
  FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = prolang
  WHERE p.oid = ANY ($1::oid[]) OR proname = ANY ($2::name[]) LIMIT ${MOST_ROWS}`

/** For each of the user's types: its name and kind, and what its parts and casts reach. */
export const TYPES = `SELECT t.oid, typname, typtype,
    concat_ws(' ', typelem, typrelid, ${all("':funcid', castfunc", "pg_cast WHERE ARRAY[t.oid, typarray] && ARRAY[castsource, casttarget]")})
  FROM pg_catalog.pg_type t WHERE t.oid >= ${FIRST_USER_ID} AND (t.oid = ANY ($1::oid[]) OR typname = ANY ($2::name[]))
  LIMIT ${MOST_ROWS}`

export const SCHEMAS = "SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = ANY ($1::name[])"

/** What the user's operators reach, of those whose name is part of `$2`. */
export const OPERATORS = `SELECT concat_ws(' ', ':funcid', oprcode::oid, oprcom, oprnegate) FROM pg_catalog.pg_operator
  WHERE oid >= ${FIRST_USER_ID} AND (oid = ANY ($1::oid[]) OR strpos($2, oprname::text) > 0)`

/** What any statement can reach without naming it: the user's casts between built-in types, and code that sorts or indexes. */
export const UNNAMED_CODE = `SELECT concat_ws(' ',
  ${all("':funcid', castfunc", `pg_cast WHERE oid >= ${FIRST_USER_ID} AND greatest(castsource, casttarget) < ${FIRST_USER_ID}`)},
  ${all("p.oid", `pg_amproc a JOIN pg_catalog.pg_proc p ON p.oid = amproc WHERE a.oid >= ${FIRST_USER_ID} AND probin IS NULL`)})`

/**
 * The ids in one of those answers, which quote the server's parse trees. Every number that could be the id of a user's
 * object counts, whatever field it is in, so no kind of node is missed.
 */
export const idsIn = (answer: string | null | undefined): Array<number> =>
  [...(answer ?? "").matchAll(/(:\w+ )?\b(\d{1,10})\b/g)]
    .filter(([, field = "", id]) =>
      Number(id) < FIRST_USER_ID ? /(funcid|fnoid|:relid) /.test(field) : !/location|stmt_len/.test(field)
    )
    .map(([, , id]) => Number(id))
    .filter((id) => id > 0 && id < 2 ** 32)
