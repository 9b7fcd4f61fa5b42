import type pg from "pg"
import type { Done, Statement } from "../../session/Wire.js"

/** A text with several statements has several results. */
export type PgResult = pg.QueryResult | Array<pg.QueryResult>

/** A query that reads binary rows gets them as bytes, since pg would read them as text. */
export interface ReadsRowBytes {
  takeRow(body: Buffer): void
}

/** Calls `client.query` for one of the pool's callers, with the text and the callback where a tracer looks for them. */
export const callQuery = (
  client: pg.Client,
  statement: Statement,
  callback: Done<any>,
  onRowReader?: (query: ReadsRowBytes) => void
): void => {
  const { text, values, makeQuery } = statement
  // Not a pg.Query: a tracer that adds a comment copies its fields, and not all of them say what they were given.
  const config = statement.rowsAsArrays ? { text, rowMode: "array" } : text
  if (!makeQuery) return client.query(config as string, values as Array<unknown>, callback)
  // pg puts the callback on the query, and by then a tracer may have wrapped it.
  const query: Partial<ReadsRowBytes> & { callback?: Done<unknown> } = makeQuery(statement, (error, result) =>
    query.callback!(error, result)
  )
  if (query.takeRow) {
    // With no name at all, OpenTelemetry adds its comment to a copy, which would have none of the query's methods.
    Object.assign(query, { text, name: "" })
    onRowReader?.(query as ReadsRowBytes)
  }
  client.query(query as pg.QueryConfig, callback)
}

const plainFields = new Set(["text", "values", "rowMode", "types", "signal"])

/** The statement that `query(...args)` stands for, unless it has a name, a callback or ways of its own. */
export const statementOf = ([first, given]: ReadonlyArray<unknown>): Statement | undefined => {
  const config = (typeof first === "string" ? undefined : first) as Record<string, unknown> | undefined
  const [text, values] = config ? [config.text, given ?? config.values] : [first, given]
  if (typeof text !== "string" || !(values === undefined || Array.isArray(values))) return undefined
  if (!config) return { text, values }
  for (const field in config) if (config[field] !== undefined && !plainFields.has(field)) return undefined
  if (config.submit !== undefined) return undefined
  const { rowMode, types } = config
  return { text, values, makeQuery: () => ({ text, values, rowMode, types }) }
}
