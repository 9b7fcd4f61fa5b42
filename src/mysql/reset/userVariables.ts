// The user variables (`@name`) that a set-up has left, as literals that keep their types.
import mysql from "mysql2"
import { isRejected, type Run } from "../../session/Wire.js"
import { makeQuery, startCommand } from "../compat/internals.js"
import type { Variables } from "./baseline.js"
import type { NewConnection } from "./tryCleaning.js"

const DOUBLE = 5
const LONGLONG = 8
const NEWDECIMAL = 246
const UNSIGNED = 32

export interface UserVariables {
  /** For each quoted name that is not NULL, the literal that brings back its value with its type. */
  readonly values: ReadonlyMap<string, string>
  /** False where the server does not list them, and only those that the set-up's text names are known. */
  readonly areAll: boolean
}

const listNames = async (run: Run, variables: Variables): Promise<Array<string> | undefined> => {
  const tables = ["information_schema.USER_VARIABLES"]
  // When performance_schema is off, its tables are there but empty.
  if (variables.get("performance_schema") === "ON") tables.push("performance_schema.user_variables_by_thread")
  for (const table of tables) {
    try {
      return (await run({ text: `SELECT VARIABLE_NAME FROM ${table} LIMIT 1000000` })).map(([name]) => name!)
    } catch (error) {
      if (!isRejected(error)) throw error
    }
  }
  return undefined
}

/** `run` gives only rows, and the types of the variables are in the columns. */
const readColumns = async ({ client, pipeline }: NewConnection, sql: string): Promise<Array<mysql.FieldPacket>> => {
  let columns: unknown
  await pipeline.roundTrip((onReply) => {
    const query = makeQuery({ sql }, (error, _, fields) => {
      columns = fields
      onReply((error as Error | null) ?? undefined)
    })
    startCommand(client, query, true)
  })
  return columns as Array<mysql.FieldPacket>
}

const literal = (
  { columnType, flags }: mysql.FieldPacket,
  [hex, charset, collation]: ReadonlyArray<string | null>
): string => {
  const text = (): string => Buffer.from(hex!, "hex").toString().replaceAll("\0", "")
  if (columnType === DOUBLE) return /e/i.test(text()) ? text() : `${text()}e0`
  if (columnType === NEWDECIMAL) return text().includes(".") ? text() : `CAST(${text()} AS DECIMAL(65))`
  if (columnType === LONGLONG) return Number(flags) & UNSIGNED ? `CAST(${text()} AS UNSIGNED)` : text()
  return `_${charset} X'${hex}' COLLATE \`${collation}\``
}

/** `texts` are the set-up's statements. */
export const readUserVariables = async (
  connection: NewConnection,
  variables: Variables,
  texts: ReadonlyArray<string>
): Promise<UserVariables> => {
  const { run } = connection
  const listed = await listNames(run, variables)
  const mentioned = texts
    .flatMap((text) => [...text.matchAll(/(?<!@)@(?:([`'"])([^`'"\n]{1,64})\1|([\w$.\u0080-\uffff]{1,64}))/g)])
    .map((match) => match[2] ?? match[3]!)
  const names = [...new Set(listed ?? mentioned)].map((name) => `@${mysql.escapeId(name, true)}`)
  const areAll = listed !== undefined
  if (names.length === 0) return { values: new Map(), areAll }
  const fields = await readColumns(connection, `SELECT ${names.join()} LIMIT 0`)
  const parts = names.map((name) => `HEX(CONCAT(${name})), CHARSET(${name}), COLLATION(${name})`)
  const [row = []] = await run({ text: `SELECT ${parts.join()} LIMIT 1` })
  const values = names.flatMap((name, index): Array<[string, string]> =>
    row[3 * index] === null ? [] : [[name, literal(fields[index]!, row.slice(3 * index, 3 * index + 3))]]
  )
  return { values: new Map(values), areAll }
}
