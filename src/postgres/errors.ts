// What PostgreSQL's errors say about their statement, and copies of some for tests.
import pg from "pg"
import { property } from "../diagnostics/words.js"
import type { Dialect } from "../session/Wire.js"

/** The server is shut down, ends the session, or the connection fails. A severity may be translated, so the code counts too. */
const fatalCodes = /^(57P|08|25P0[34])/
/** The server's own faults, and "statement completion unknown". */
const doubtfulCodes = /^(XX|58|40003)/

export const kindOfError: Dialect["kindOfError"] = (error) => {
  const [code, severity] = [String(property(error, "code")), property(error, "severity")]
  if (severity === "FATAL" || severity === "PANIC" || fatalCodes.test(code)) return "fatal"
  return /^[0-9FHP][0-9A-Z]{4}$/.test(code) && !doubtfulCodes.test(code) ? "refusal" : undefined
}

export const serverError = (code: string, message: string, fields?: object): Error =>
  Object.assign(new pg.DatabaseError(message, message.length, "error"), { severity: "ERROR", code }, fields)

export const rolledBack = (): Error =>
  Object.assign(new Error("COMMIT became a rollback, because a statement in the transaction had failed"), {
    code: "25P02"
  })

export const imitateError: Dialect["imitateError"] = (kind) => {
  if (kind === "lost") return new Error("Connection terminated unexpectedly")
  if (kind === "cancelled") return serverError("57014", "canceling statement due to user request")
  return serverError("40001", "could not serialize access due to read/write dependencies among transactions", {
    detail: "Reason code: Canceled on identification as a pivot, during commit attempt.",
    hint: "The transaction might succeed if retried."
  })
}
