// A prepared statement soon runs with one plan for all values, which on skewed data can be a thousand times too slow.
// That cannot happen where the plan finds each row by a whole unique key.
import type { TextRow } from "../../session/Wire.js"

/** Each unique index of these tables: its name, and its columns as EXPLAIN spells them, in JSON. */
export const UNIQUE_KEYS = `SELECT relname, to_json(ARRAY(
    SELECT pg_get_indexdef(indexrelid, n, false) FROM generate_series(1, indnkeyatts) n)), indisunique AND indpred IS NULL
  FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indexrelid WHERE indrelid = ANY ($1::oid[])`

interface PlanNode {
  readonly "Node Type": string
  readonly "Index Name"?: string
  readonly "Index Cond"?: string
  readonly Plans?: ReadonlyArray<PlanNode>
}

/** These give no more than one row for each that they get. */
const passingNodes = /^(Result|Limit|Nested Loop|Sort|Aggregate|Unique|Memoize|Materialize|Subquery Scan)$/

/** Leaves out the table before a column, and the `::text` with which a `varchar` is compared. */
const simplified = (expression: string): string =>
  expression.replace(/\((\w+|"[^"]+")\./g, "(").replace(/\(\((\w+|"[^"]+")\)::text /g, "($1 ")

const equates = (condition: string, column: string): boolean =>
  simplified(condition)
    .split(`(${column} = `)
    .slice(1)
    .some((value) => !value.startsWith("ANY "))

const columnWithParameter = /\(([a-z_]\w*|"[^"]+") (=|<>|<=?|>=?) \$\d+\)/g

/**
 * A plan for given values works out what it can from them first, which can raise an error or spare one, as in
 * `$2 OR 1 / n > 0`. It can do nothing with a value that is only compared to a column.
 */
const onlyComparesParameters = (part: unknown): boolean =>
  typeof part === "string"
    ? !/\$\d/.test(simplified(part).replace(columnWithParameter, ""))
    : typeof part !== "object" || Object.values(part ?? {}).every(onlyComparesParameters)

/** `explained` is the generic plan, in JSON, and `indexes` the answer to `UNIQUE_KEYS`. */
export const readsByKey = (explained: string, indexes: ReadonlyArray<TextRow>): boolean => {
  const findsOneRow = ({ "Index Name": name, "Index Cond": condition = "" }: PlanNode): boolean => {
    // The plan does not say which schema's index it means.
    const candidates = indexes.filter(([index]) => index === name)
    const isCovered = ([, columns, isUnique]: TextRow): boolean =>
      isUnique === "t" && (JSON.parse(columns!) as Array<string>).every((column) => equates(condition, column))
    return candidates.length > 0 && candidates.every(isCovered)
  }
  const isBounded = (node: PlanNode): boolean =>
    (passingNodes.test(node["Node Type"]) || findsOneRow(node)) && (node.Plans ?? []).every(isBounded)
  const plans = JSON.parse(explained) as Array<{ readonly Plan: PlanNode }>
  return plans.every(({ Plan }) => isBounded(Plan) && onlyComparesParameters(Plan))
}
