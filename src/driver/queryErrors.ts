import { RegExp as Re } from "effect"
import { describeError, formatMillis } from "../insight/words.js"
import { QueryError } from "../QueryError.js"
import { redact, type Syntax, tokenize } from "./tokens.js"
import { property, type Statement } from "./Wire.js"

/** Fields in which servers and drivers repeat rows or the statement. They stay readable, but are never printed. */
const fieldsWithData = ["detail", "hint", "where", "internalQuery", "sql"]
const quotedData = /(?<!column )(["']).*\1(?= for (?:key|column) )|(?<!column )(["']).*\2/s

function* textsIn(value: unknown, seen = new Set<unknown>()): Generator<string> {
  if (typeof value === "string" || typeof value === "number" || typeof value === "bigint") {
    yield String(value)
  } else if (typeof value === "object" && value !== null && !seen.has(value) && !ArrayBuffer.isView(value)) {
    seen.add(value)
    for (const part of Object.values(value)) yield* textsIn(part, seen)
  }
}

/** Takes the statement's values and literals out of a driver's error, in place. */
export const scrub = (error: unknown, statement: Statement, syntax: Syntax, quotesData: boolean): void => {
  if (!(error instanceof Error)) return
  const original = error.message
  const literals = [...tokenize(statement.text, syntax)].flatMap(({ kind, text }) =>
    kind === "literal" ? text.replace(/^(['"]|\$\w*\$)(.*)\1$/s, "$2") : []
  )
  const secrets = [...textsIn([statement.values, literals])].filter((text) => text && original.includes(text))
  let message = quotesData ? original.replace(quotedData, "?") : original
  for (const secret of new Set(secrets.sort((a, b) => b.length - a.length))) {
    // A short value is common inside other words, where it gives nothing away.
    const pattern = secret.length < 6 ? new RegExp(`(?<!\\w)${Re.escape(secret)}(?!\\w)`, "g") : secret
    message = message.replaceAll(pattern, "?")
  }
  if (error.stack) error.stack = error.stack.replace(original, () => message)
  error.message = message
  if ("sqlMessage" in error) error.sqlMessage = message
  for (const field of fieldsWithData) {
    if (Object.hasOwn(error, field)) Object.defineProperty(error, field, { enumerable: false })
  }
}

const codeOf = (error: unknown): string | undefined => {
  const code = property(error, "code")
  return typeof code === "string" ? code : undefined
}

export const rejected = (cause: unknown, statement: Statement, syntax: Syntax): QueryError =>
  new QueryError({
    reason: "rejected",
    code: codeOf(cause),
    cause,
    message: `${describeError(cause)}. Statement: ${redact(statement.text, syntax)}`
  })

export const connectionLost = (cause: unknown, sent: boolean): QueryError =>
  new QueryError({
    reason: "connection-lost",
    code: codeOf(cause),
    cause,
    message:
      `The connection was lost: ${describeError(cause)}. ` +
      (sent
        ? "The statement may have run, so repeat it only if that is safe."
        : "The statement was not sent. Borrow another connection.")
  })

export const timedOut = (millis: number, statement: Statement, syntax: Syntax): QueryError =>
  new QueryError({
    reason: "timeout",
    message: `The statement took longer than queryTimeout (${formatMillis(millis)}) and is being cancelled: ${redact(statement.text, syntax)}`
  })

export const released = (): QueryError =>
  new QueryError({
    reason: "released",
    message: "This connection has gone back to the pool. Finish all work on it inside the loan, or borrow again."
  })
