import mysql from "mysql2"
import type { Run } from "../session/Wire.js"
import { words } from "../sqltext/tokens.js"

export const TRACKER = "session_track_state_change"

/** These differ from one statement to the next, or are the server's to set. */
const fleeting = words(`rand_seed1 rand_seed2 timestamp last_insert_id identity insert_id warning_count error_count
  in_transaction last_gtid gtid_owned statement_id pseudo_thread_id character_set_database collation_database`)
/** The handshake chose these, and a reset returns them to whatever the server's defaults are by then. */
const fromHandshake = words("character_set_client character_set_results collation_connection sql_mode")

export type Variables = ReadonlyMap<string, string>

const show = async (run: Run, scope: string): Promise<Map<string, string>> =>
  new Map((await run({ text: `SHOW ${scope} VARIABLES` })) as Array<[string, string]>)

export const readVariables = async (run: Run): Promise<{ session: Variables; global: Variables }> => {
  const session = await show(run, "SESSION")
  if (session.has("wait_timeout")) return { session, global: await show(run, "GLOBAL") }
  // The session's limit on rows has cut the list short.
  const limit = (await run({ text: "SELECT @@sql_select_limit LIMIT 1" }))[0]![0]!
  await run({ text: "SET sql_select_limit = 100000" })
  return { session: (await show(run, "SESSION")).set("sql_select_limit", limit), global: await show(run, "GLOBAL") }
}

/** Written so that it reads the same in any `sql_mode` and character set. */
const literal = (value: string): string => {
  if (/^-?\d+(\.\d+)?$/.test(value)) return value
  return /^[\w ,:+=./-]*$/.test(value) ? `'${value}'` : `_utf8mb4 X'${Buffer.from(value).toString("hex")}'`
}

const readOnlyVariable = new Set<unknown>(["ER_VARIABLE_IS_READONLY", "ER_INCORRECT_GLOBAL_LOCAL_VAR"])

/** The assignments that bring the session's system variables back after a reset. `texts` are what set it up. */
export const readAssignments = async (
  run: Run,
  { session, global }: { session: Variables; global: Variables },
  texts: ReadonlyArray<string>
): Promise<Array<string>> => {
  const mentioned = new Set(texts.join(" ").toLowerCase().match(/\w+/g))
  const assignments: Array<string> = []
  for (const [name, value] of session) {
    const differs = global.has(name) ? value !== global.get(name) : mentioned.has(name)
    if (name === TRACKER || fleeting.has(name) || !(differs || fromHandshake.has(name))) continue
    const assignment = `@@session.${name} = ${name === "character_set_results" && !value ? "NULL" : literal(value)}`
    const refusal = fromHandshake.has(name) || (await run({ text: `SET ${assignment}` }).catch(({ code }) => code))
    if (!readOnlyVariable.has(refusal)) assignments.push(assignment)
  }
  return assignments
}

/** The assignments that bring back the session's user variables, and a clock that it has stopped. */
export const readExtras = async (
  run: Run,
  variables: Variables,
  texts: ReadonlyArray<string>
): Promise<Array<string>> => {
  if (texts.every((text) => text === "")) return []
  const list = (table: string): ReturnType<Run> => run({ text: `SELECT DISTINCT VARIABLE_NAME FROM ${table}` })
  const listed = await list("information_schema.USER_VARIABLES")
    .catch(() => list("performance_schema.user_variables_by_thread"))
    .catch(() => [])
  // Not every user may list them.
  const mentioned = texts.flatMap((text) => text.match(/(?<=(?<!@)@[`'"]?)[\w$.]+/g) ?? [])
  const names = [...new Set([...listed.map(([name]) => name!), ...mentioned])].map(
    (name) => `@${mysql.escapeId(name, true)}`
  )
  // Only of a number is the hexadecimal form not that of its text.
  const asLiteral = (name: string): string => `IF(HEX(${name}) <> HEX(CONCAT(${name})), CONCAT(${name}),
      CONCAT('_', CHARSET(${name}), ' X''', HEX(${name}), ''' COLLATE \`', COLLATION(${name}), '\`'))`
  const [[clock, ...values] = []] = await run({ text: `SELECT ${["@@timestamp", ...names.map(asLiteral)].join()}` })
  const stopped = Number(clock) === Number(variables.get("timestamp")) && texts.some((text) => /timestamp/i.test(text))
  return [
    ...names.flatMap((name, index) => (values[index] ? `${name} = ${values[index]}` : [])),
    ...(stopped ? [`@@session.timestamp = ${literal(clock!)}`] : [])
  ]
}
