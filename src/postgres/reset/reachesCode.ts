import type { Run } from "../../session/Wire.js"
import { ROUTINE_CODE, TABLE_EXPRESSIONS, USERS_OWN } from "./baseline.js"

const REACHES_CODE = `WITH RECURSIVE named (name, routine, view, expression) AS (
    SELECT proname::text || '(', oid, NULL::oid, NULL FROM pg_catalog.pg_proc WHERE ${USERS_OWN}
    UNION ALL SELECT relname::text, NULL, oid, NULL FROM pg_catalog.pg_class WHERE relkind = 'v' AND ${USERS_OWN}
    UNION ALL SELECT relname::text, tgfoid, NULL, NULL FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_class it ON it.oid = tgrelid
      WHERE $3 AND NOT tgisinternal
    UNION ALL SELECT relname::text, NULL, NULL, pg_catalog.pg_get_expr(expression, relation)
      FROM ${TABLE_EXPRESSIONS} JOIN pg_catalog.pg_class ON oid = relation WHERE $3 AND expression::text LIKE '%:funcid%'
  ), reached (code) AS (
    SELECT $1::text COLLATE "C"
    UNION SELECT coalesce((SELECT ${ROUTINE_CODE} FROM pg_catalog.pg_proc WHERE oid = routine), pg_catalog.pg_get_viewdef(view), expression)
    FROM named, reached WHERE pg_catalog.strpos(pg_catalog.lower(code), pg_catalog.lower(name)) > 0
      AND (name LIKE '%(' OR pg_catalog.lower(name) = ANY (pg_catalog.regexp_split_to_array(pg_catalog.lower(code), '[^[:alnum:]_]+'))))
  SELECT pg_catalog.bool_or(code ~* $2) FROM reached`

/**
 * Whether a text matches a pattern, or a routine or view does that it reaches by name. With `throughTables`, it also
 * reaches the triggers, defaults, checks and policies of each table that it names.
 */
export const reachesCode = async (run: Run, text: string, pattern: string, throughTables: boolean): Promise<boolean> =>
  (await run({ text: REACHES_CODE, values: [text, pattern, throughTables], pins: true }))[0]?.[0] === "t"
