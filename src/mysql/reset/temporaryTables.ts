// Copies the definitions and rows of a set-up's temporary tables, so it does not matter which statement filled them.
import mysql from "mysql2"
import { CannotClean, MOST_KEPT_BYTES, tooLargeToKeep } from "../../session/CannotClean.js"
import { type Run, tryAsking } from "../../session/Wire.js"
import { NO_ROW_LIMITS } from "./repeats.js"

/** With these settings, every value and definition is written in a form that reads back the same. */
export const PORTABLE_TEXT = `SET character_set_results = utf8mb4, time_zone = '+00:00', sql_quote_show_create = 1,
  sql_mode = 'NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES', ${NO_ROW_LIMITS.join(", ")}`

/** Well under the smallest usual `max_allowed_packet`. */
const SAFE_PACKET_BYTES = 500_000

const IDENTIFIER = /`(?:[^`]|``)+`|"[^"]+"|[\w$\u0080-\uffff]+/.source
const NAME = new RegExp(
  String.raw`(?<=\b(?:table|sequence|exists|into|from|update|rename|to|as)\b)\s*(${IDENTIFIER})(?:\s*\.\s*(${IDENTIFIER}))?`,
  "gi"
)
const NEXT_ID = / AUTO_INCREMENT=\d+/

const quoted = (identifier: string): string =>
  identifier.startsWith("`") ? identifier : mysql.escapeId(identifier.replaceAll('"', ""), true)

/** Whatever in the texts could be the name of a table. Strings count, since `PREPARE` can run them. */
export const namesIn = (texts: ReadonlyArray<string>): Set<string> => {
  const matches = texts.flatMap((text) => [...text.matchAll(NAME)])
  return new Set(matches.map(([, first, second]) => (second ? `${quoted(first!)}.${quoted(second)}` : quoted(first!))))
}

/** The parts of stored routines that make temporary tables, as far as this user may read those. */
export const readRoutineTexts = async (run: Run): Promise<Array<string>> => {
  const text =
    "SELECT ROUTINE_DEFINITION FROM information_schema.ROUTINES WHERE ROUTINE_DEFINITION LIKE '%temporary%' LIMIT 100000"
  return (await run({ text })).flatMap(([body]) => body!.match(/\btemporary\s+table\b[^(;]{1,200}/gi) ?? [])
}

/** For each of the `names` that is a temporary table, its `CREATE TABLE`. No server lists them for an ordinary user. */
export const readDefinitions = async (run: Run, names: Iterable<string>): Promise<Map<string, string>> => {
  await run({ text: PORTABLE_TEXT })
  const definitions = new Map<string, string>()
  for (const name of names) {
    const definition = (await tryAsking(run, { text: `SHOW CREATE TABLE ${name}` }))?.[1]
    if (definition?.startsWith("CREATE TEMPORARY")) definitions.set(name, definition)
  }
  return definitions
}

/** The first table that is missing from `got`, or has other columns or keys there. */
export const firstDifference = (wanted: Map<string, string>, got: Map<string, string>): string | undefined =>
  [...wanted].find(([name, definition]) => got.get(name)?.replace(NEXT_ID, "") !== definition.replace(NEXT_ID, ""))?.[0]

/** The server prints a character that it cannot show as `?`, a FLOAT's default with six digits, and a sequence as a table. */
const isInexact = /[?\ufffd]|\bfloat\b.* DEFAULT '?-?\d| SEQUENCE=1\b/

/** The statements that make these tables again, unless one of their definitions may not be exact. */
export const creating = (definitions: Map<string, string>): Array<string> | undefined =>
  [...definitions.values()].some((definition) => isInexact.test(definition))
    ? undefined
    : [...definitions].map(
        ([table, definition]) =>
          `CREATE TEMPORARY TABLE IF NOT EXISTS ${table} ${definition.slice(definition.indexOf("(\n"))}`
      )

/** Oracle's MySQL keeps a date or a decimal inside a JSON value as such, and its text does not say so. */
const refuseTypedJson = async (run: Run, table: string, column: string): Promise<void> => {
  const copy = `CAST(CONCAT(${column}) AS JSON)`
  const text = `SELECT 1 FROM ${table} WHERE ${copy} <> ${column} OR CONCAT(${copy}) <> CONCAT(${column}) LIMIT 1`
  if ((await run({ text })).length === 0) return
  throw new CannotClean(
    `the connection's set-up puts a date or a decimal into the JSON of ${table}.${column}, which cannot be copied exactly`,
    "cast that value to a string or a DOUBLE"
  )
}

/** Rows are put back in UTC, so a stored column that is computed from a TIMESTAMP could come out with another date. */
const refuseZonedColumn = (table: string, definition: string, timestamp: string): void => {
  if (!definition.split("\n").some((line) => /GENERATED ALWAYS AS (.*) STORED/.exec(line)?.[1]!.includes(timestamp)))
    return
  throw new CannotClean(
    `a stored column of the temporary table ${table} is computed from ${timestamp}, and so depends on the time zone`,
    "make that column VIRTUAL, or the other a DATETIME"
  )
}

/** An expression that gives a column's value as a literal. */
const literalOf = (column: string, type: string): string => {
  // As text, a FLOAT has only six digits.
  const value = type.startsWith("float")
    ? `CONCAT(${column} + 0e0)`
    : type.startsWith("vector")
      ? column
      : `CONCAT(${column})`
  return `IF(${column} IS NULL, 'NULL', CONCAT('CONVERT(X''', HEX(${value}), ''' USING ', CHARSET(${value}), ')'))`
}

const inserting = (head: string, rows: ReadonlyArray<string>): Array<string> => {
  const statements: Array<string> = []
  for (const row of rows) {
    const last = statements.at(-1)
    if (last && last.length + row.length < SAFE_PACKET_BYTES) statements[statements.length - 1] = `${last},${row}`
    else statements.push(`${head} ${row}`)
  }
  return statements
}

/** The statements that give these tables the rows that they have now. They need `PORTABLE_TEXT`. */
export const readRefill = async (run: Run, definitions: Map<string, string>): Promise<Array<string>> => {
  const refill: Array<string> = []
  let bytesLeft = MOST_KEPT_BYTES
  for (const [table, definition] of definitions) {
    // MariaDB shows a sequence as a table. Its row is past all the values that it has cached, so NEXTVAL is asked instead.
    if (/ SEQUENCE=1\b/.test(definition)) {
      refill.push(`DO SETVAL(${table}, ${(await run({ text: `SELECT NEXTVAL(${table})` }))[0]![0]}, 0)`)
      continue
    }
    const columns = (await run({ text: `SHOW COLUMNS FROM ${table}` }))
      .filter(([, , , , , extra]) => !/(VIRTUAL|STORED) GENERATED/.test(extra ?? ""))
      .map(([name, type]) => ({ name: mysql.escapeId(name, true), type: type! }))
    for (const { name, type } of columns) {
      if (type === "json") await refuseTypedJson(run, table, name)
      if (type.startsWith("timestamp")) refuseZonedColumn(table, definition, name)
    }
    const row = `CONCAT('(', ${columns.map(({ name, type }) => literalOf(name, type)).join(", ',', ")}, ')')`
    // A row that is longer than the server's max_allowed_packet comes out as NULL.
    const text = `SELECT SUM(COALESCE(LENGTH(${row}), ${MOST_KEPT_BYTES + 1})) FROM ${table}`
    bytesLeft -= Number((await run({ text }))[0]![0])
    if (bytesLeft < 0) throw tooLargeToKeep(table)
    const rows = (await run({ text: `SELECT ${row} FROM ${table} USE INDEX ()` })).map(([literals]) => literals!)
    refill.push(`TRUNCATE ${table}`)
    refill.push(...inserting(`INSERT INTO ${table} (${columns.map(({ name }) => name).join()}) VALUES`, rows))
    const nextId = NEXT_ID.exec(definition.slice(definition.lastIndexOf("\n) ")))
    if (nextId) refill.push(`ALTER TABLE ${table}${nextId[0]}`)
  }
  return refill
}
