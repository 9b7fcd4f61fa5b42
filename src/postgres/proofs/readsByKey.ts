// A prepared statement soon runs with one plan for all values, which on skewed data can be a thousand times too slow.
// That cannot happen where the plan finds each row by a whole unique key.
import type { TextRow } from "../../session/Wire.js"

/** Each index of these tables: its name, its columns as EXPLAIN spells them, whether it is unique or partial, and its table. */
export const INDEXES = `SELECT c.relname, to_json(ARRAY(
    SELECT pg_get_indexdef(indexrelid, n, false) FROM generate_series(1, indnkeyatts) n)), indisunique, indpred IS NOT NULL, t.relname
  FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indexrelid JOIN pg_catalog.pg_class t ON t.oid = indrelid
  WHERE indrelid = ANY ($1::oid[])`

interface PlanNode {
  readonly "Node Type": string
  readonly "Index Name"?: string
  readonly "Index Cond"?: string
  readonly "Relation Name"?: string
  readonly Filter?: string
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

/** Whether the node finds its row by a whole unique key, and would still do so with other statistics. */
const findsOneRow = (node: PlanNode, indexes: ReadonlyArray<TextRow>): boolean => {
  const { "Index Name": used, "Index Cond": condition = "", "Relation Name": table, Filter: filter } = node
  const conditions = simplified(`${condition} ${filter ?? ""}`)
  // The plan does not say which schema's table it means, so all of that name must pass.
  const ofTable = indexes.filter((row) => row[4] === table)
  const isSafe = ([name, json, isUnique, isPartial]: TextRow): boolean => {
    const columns = JSON.parse(json!) as Array<string>
    if (isUnique === "t" && isPartial === "f" && columns.every((column) => equates(condition, column))) return true
    // After an ANALYZE the planner could prefer any other index that fits a condition.
    const isSpecial = isPartial === "t" || columns[0]!.includes("(")
    return name !== used && !conditions.includes(`(${columns[0]} `) && !(isSpecial && filter)
  }
  return ofTable.some(([name]) => name === used) && ofTable.every(isSafe)
}

/** `explained` is the generic plan, in JSON, and `indexes` the answer to `INDEXES`. */
export const readsByKey = (explained: string, indexes: ReadonlyArray<TextRow>): boolean => {
  const isBounded = (node: PlanNode): boolean =>
    (passingNodes.test(node["Node Type"]) || findsOneRow(node, indexes)) && (node.Plans ?? []).every(isBounded)
  const plans = JSON.parse(explained) as Array<{ readonly Plan: PlanNode }>
  return plans.every(({ Plan }) => isBounded(Plan) && onlyComparesParameters(Plan))
}
