// Turns statements into mysql2's commands.
import type mysql from "mysql2"
import type { Statement } from "../../session/Wire.js"
import { collectCommands, type Command, type CommandCallback, makeQuery, serverVersionOf } from "./internals.js"

/** The pool's own rows are arrays of text, whatever the user's options are. */
const asText = {
  rowsAsArray: true,
  nestTables: false,
  namedPlaceholders: false,
  typeCast: (field: mysql.TypeCastField): string | null => field.string("utf8")
}

/** Client and server both keep the text of a prepared statement, so a longer one is closed after use. */
const LONGEST_KEPT = 10_000

const optionsOf = ({ text, internal, rowsAsArrays }: Statement): mysql.QueryOptions =>
  internal ? { sql: text, ...asText } : rowsAsArrays ? { sql: text, rowsAsArray: true } : { sql: text }

/** A borrower's statement goes through the client's `query` or `execute`, so that tracers see it. Nothing is sent yet. */
export const commandsFor = (
  client: mysql.Connection,
  statement: Statement,
  callback: CommandCallback
): Array<Command> => {
  if (statement.internal && !statement.values) return [makeQuery(optionsOf(statement), callback)]
  // mysql2 takes a plain text several microseconds faster than options, which it copies.
  const options = (statement.internal || statement.rowsAsArrays ? optionsOf(statement) : statement.text) as string
  const values = (statement.values ?? []) as Array<never>
  return collectCommands(client, () => {
    if (statement.onRow) client.query(options, values)
    else if (statement.prepare) client.execute(options, values, callback)
    else client.query(options, values, callback)
  })[1]
}

export const unprepareIfLong = (client: mysql.Connection, statement: Statement): void => {
  if (statement.prepare && statement.text.length > LONGEST_KEPT) client.unprepare(optionsOf(statement) as never)
}

/**
 * The pool's statements have comments that only some servers execute, and RDS Proxy pins a session that sends one. This
 * replaces each with its code if the server's version would execute it, and with nothing otherwise.
 */
export const withoutVersionComments = (client: mysql.Connection, statement: Statement): Statement => {
  const version = serverVersionOf(client)
  const [major = 0, minor = 0, patch = 0] = version.split(".").map((part) => Number.parseInt(part))
  const executes = (since: string | undefined): boolean =>
    version.includes("MariaDB") ? !since : major * 10_000 + minor * 100 + patch >= Number(since)
  const text = statement.text.replace(/\/\*(?:M!|!(\d+)) (.*?) \*\//g, (_, since: string | undefined, code: string) =>
    executes(since) ? code : ""
  )
  return { ...statement, text }
}
