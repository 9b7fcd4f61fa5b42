// The system variables that a session has when it is first lent, as assignments that bring them back after a reset.
import mysql from "mysql2"
import { property } from "../../diagnostics/words.js"
import { isRejected, type Run } from "../../session/Wire.js"
import { words } from "../../sqltext/tokens.js"
import { CannotClean } from "../../session/CannotClean.js"

/** While this is on, the server flags a reply whose statement has changed the session. */
export const TRACKER = "session_track_state_change"
/** The key under which `Variables` has the role, on a server that has roles. MariaDB's is empty for none. */
export const ROLE = "CURRENT_ROLE()"
export const ROLE_COLUMN = `/*!80000 , ${ROLE} */ /*M! , ${ROLE} */`

/** These differ from one statement to the next, or are the server's to set. */
const neverRestored = words(`rand_seed1 rand_seed2 timestamp last_insert_id identity insert_id warning_count error_count
  in_transaction last_gtid gtid_seq_no gtid_owned statement_id pseudo_thread_id character_set_database collation_database
  original_commit_timestamp original_server_version immediate_server_version ${TRACKER} ${ROLE}`)

/** The client chose these when it logged in. */
const fromHandshake = words(
  "character_set_client character_set_results character_set_connection collation_connection sql_mode"
)

/**
 * An open session ignores a SET GLOBAL, but a reset takes every variable from the present defaults. So these are always
 * restored: they decide what a statement returns, stores or fails with, and any user may set them.
 */
const keptFromSetGlobal =
  words(`time_zone autocommit completion_type transaction_isolation transaction_read_only tx_isolation
  tx_read_only auto_increment_increment auto_increment_offset foreign_key_checks unique_checks check_constraint_checks
  div_precision_increment group_concat_max_len max_sort_length default_week_format lc_time_names lc_messages
  block_encryption_mode default_regex_flags old_mode sql_auto_is_null sql_safe_updates sql_select_limit max_join_size
  sql_big_selects cte_max_recursion_depth max_recursive_iterations max_sp_recursion_depth default_storage_engine
  explicit_defaults_for_timestamp innodb_snapshot_isolation innodb_lock_wait_timeout lock_wait_timeout
  max_execution_time max_statement_time wait_timeout wsrep_sync_wait group_replication_consistency`)

/** ER_GLOBAL_VARIABLE, ER_INCORRECT_GLOBAL_LOCAL_VAR, ER_VARIABLE_IS_READONLY */
const notSessionVariable = new Set<unknown>([1229, 1238, 1621])

export type Variables = ReadonlyMap<string, string>

export const isMariadb = (variables: Variables): boolean => variables.has("in_transaction")

/** A limit on rows would cut SHOW short or make it fail, so this may lift the session's limits. A cleaning must follow. */
export const readVariables = async (run: Run): Promise<Variables> => {
  // These are read first: two may be changed below, and SHOW would cut a long `init_connect` short.
  const exact = ["sql_select_limit", "sql_big_selects", "init_connect"]
  const columns = exact.map((name) => `@@${name}`).join(", ")
  const [values = []] = await run({ text: `SELECT ${columns} ${ROLE_COLUMN} LIMIT 1` })
  if (Number(values[0]) < 10_000 || values[1] === "0")
    await run({ text: "SET sql_select_limit = 10000, sql_big_selects = 1" })
  const variables = new Map((await run({ text: "SHOW SESSION VARIABLES" })) as Array<[string, string]>)
  for (const [index, name] of exact.entries()) variables.set(name, values[index] ?? "")
  if (values.length > exact.length) variables.set(ROLE, values.at(-1) ?? "")
  // The old names of these two raise a warning where the new ones exist.
  if (variables.has("transaction_isolation"))
    for (const name of ["tx_isolation", "tx_read_only"]) variables.delete(name)
  return variables
}

/** The statement that brings back the role among these variables. Oracle's MySQL gives its roles ready quoted. */
export const setRole = (variables: Variables): string => {
  const role = variables.get(ROLE)
  return `SET ROLE ${role && isMariadb(variables) ? mysql.escapeId(role) : role || "NONE"}`
}

/** A literal that reads the same in any `sql_mode` and character set. */
const literal = (value: string): string => {
  if (/^-?\d+(\.\d+)?$/.test(value)) return value
  return /^[\w ,:+=./-]*$/.test(value) ? `'${value}'` : `_utf8mb4 X'${Buffer.from(value).toString("hex")}'`
}

export interface Assignments {
  /** What the handshake and the set-up chose. */
  readonly chosen: ReadonlyArray<string>
  /** `chosen`, and the defaults that a later SET GLOBAL must not change. */
  readonly all: ReadonlyArray<string>
}

/** The assignments that lead from `defaults`, the variables after a reset, to `wanted`. `texts` are the set-up's statements. */
export const readAssignments = async (
  run: Run,
  wanted: Variables,
  defaults: Variables,
  texts: ReadonlyArray<string>
): Promise<Assignments> => {
  const mentioned = new Set(texts.join(" ").toLowerCase().match(/\w+/g))
  const chosen: Array<string> = []
  const all: Array<string> = []
  for (const [name, value] of wanted) {
    if (neverRestored.has(name)) continue
    const differs = value !== defaults.get(name)
    const isChosen = differs || mentioned.has(name) || fromHandshake.has(name)
    const isKnown = fromHandshake.has(name) || keptFromSetGlobal.has(name)
    if (!isChosen && !isKnown) continue
    const assignment = `@@session.${name} = ${name === "character_set_results" && !value ? "NULL" : literal(value)}`
    try {
      // SHOW SESSION lists global variables too, some of which change with every commit. Only trying tells them apart.
      if (!isKnown) await run({ text: `SET ${assignment}` })
    } catch (error) {
      if (!isRejected(error)) throw error
      if (!differs || notSessionVariable.has(property(property(error, "cause"), "errno"))) continue
      throw new CannotClean(`this user may not set ${name} again after a reset`, "grant that right", error)
    }
    all.push(assignment)
    if (isChosen) chosen.push(assignment)
  }
  return { chosen, all }
}

/** The assignment that stops the session's clock again, if its set-up has stopped it. */
export const readStoppedClock = async (run: Run, variables: Variables): Promise<Array<string>> => {
  const standsStill = async (): Promise<boolean> =>
    Number((await run({ text: "SELECT @@timestamp LIMIT 1" }))[0]![0]) === Number(variables.get("timestamp"))
  if (!(await standsStill())) return []
  // A coarse clock may not have ticked yet.
  await run({ text: "DO SLEEP(0.05)" })
  return (await standsStill()) ? [`@@session.timestamp = ${literal(variables.get("timestamp")!)}`] : []
}
