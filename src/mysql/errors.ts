// What MySQL's errors say about their statement, and copies of some for tests.
import { property } from "../diagnostics/words.js"
import type { Dialect } from "../session/Wire.js"

/** The server shuts down, or has killed or timed out the session. */
const fatalErrors = new Set<unknown>([1053, 1927, 3169, 4031])
/** A commit has failed half way, in the server or in its replication. */
const doubtfulErrors = new Set<unknown>([1105, 1180, 1598, 3100])
/** From here on the numbers are those of clients and proxies, which may have lost the server's answer. */
const isOfProxy = (errno: number): boolean => (errno >= 2_000 && errno < 3_000) || errno >= 9_000

export const kindOfError: Dialect["kindOfError"] = (error) => {
  const errno = property(error, "errno")
  if (property(error, "fatal") || fatalErrors.has(errno)) return "fatal"
  return property(error, "sqlState") && !doubtfulErrors.has(errno) && !isOfProxy(Number(errno)) ? "refusal" : undefined
}

export const serverError = (code: string, errno: number, sqlState: string, sqlMessage: string): Error =>
  Object.assign(new Error(sqlMessage), { code, errno, sqlState, sqlMessage })

/** The error that mysql2 gives for it. Programs retry on these fields. */
export const closedByServer = (): Error =>
  Object.assign(new Error("Connection lost: The server closed the connection."), {
    fatal: true,
    code: "PROTOCOL_CONNECTION_LOST"
  })

export const imitateError: Dialect["imitateError"] = (kind) => {
  if (kind === "lost") return closedByServer()
  if (kind === "cancelled") return serverError("ER_QUERY_INTERRUPTED", 1317, "70100", "Query execution was interrupted")
  const message = "Deadlock found when trying to get lock; try restarting transaction"
  return serverError("ER_LOCK_DEADLOCK", 1213, "40001", message)
}
