import { Scanner, type Syntax } from "./tokens.js"

export type Sent = { readonly text: string; readonly values?: unknown }

const LONGEST_STATEMENT = 300
const LONGEST_MESSAGE = 10_000
/** A shorter value is common inside other words, where it gives nothing away. */
const DISTINCTIVE = 6
/** Servers cut long values short, so this much of one is enough to find it by. */
const ENOUGH = 24
const LONGEST_NAME = 200

/** PostgreSQL takes the value of a setting without quotes too. */
const inSetValue = /(^|;) ?set [^;=]*(=| to )[?, ]*$/i

/** The statement without its literals and comments, short enough for a log line. */
export const redact = (sql: string, syntax: Syntax): string => {
  let shown = ""
  for (const token = new Scanner(sql, syntax); token.next();) {
    if (token.kind === "unsure" || shown.length > LONGEST_STATEMENT) return `${shown}…`
    const isValue = token.kind === "literal" || (/^(word|quotedName)$/.test(token.kind) && inSetValue.test(shown))
    const standIn = token.kind === "gap" ? " " : isValue ? "?" : undefined
    if (!standIn || !shown.endsWith(standIn)) shown += standIn ?? token.text
  }
  return shown.trim()
}

const visitValues = (value: unknown, visit: (text: string) => void, seen: Set<unknown>): void => {
  if (typeof value === "number" || typeof value === "bigint") return visit(String(value))
  if (Buffer.isBuffer(value)) return visit(value.toString("utf8", 0, LONGEST_MESSAGE))
  if (typeof value === "string") {
    // The server can quote one field of a JSON text.
    if (/^[{[]/.test(value)) for (const part of value.split('"')) if (/\w/.test(part)) visit(part)
    return visit(value)
  }
  if (typeof value !== "object" || value === null || seen.has(value) || ArrayBuffer.isView(value)) return
  seen.add(value)
  for (const part of Array.isArray(value) ? value : Object.values(value)) visitValues(part, visit, seen)
}

/** Lower case that keeps the length. Values are compared in this form, since a routine may have changed their case. */
const fold = (text: string): string => text.replaceAll("İ", "i").toLowerCase()

const visitLiterals = (sql: string, syntax: Syntax, visit: (text: string) => void): void => {
  for (const token = new Scanner(sql, syntax); token.next();) {
    if (token.kind !== "literal" && token.kind !== "unsure") continue
    const { text } = token
    const first = text.charCodeAt(0)
    if (token.kind === "unsure" || (first | 32) === 101) for (const part of text.split(/['"\\]/)) visit(part)
    else if (first >= 48) visit(text)
    else {
      const quote = text[0] === "$" ? text.indexOf("$", 1) + 1 : 1
      visit(text.slice(quote, -quote))
    }
  }
}

/** Everything from the first quote to the last, short of the name of a column or key. */
const hideQuoted = (message: string): string => {
  const start = message.search(/(?<!column |column "[^"]{1,64}|\w)["']/)
  if (start < 0) return message
  const quote = message[start]!
  const beforeName = Math.max(message.lastIndexOf(`${quote} for key `), message.lastIndexOf(`${quote} for column `))
  const end =
    beforeName > start && /^[^'"]*'[^']*'[^'"]*$|^ for column /.test(message.slice(beforeName + 1))
      ? beforeName
      : message.lastIndexOf(quote)
  return `${message.slice(0, start)}?${end > start ? message.slice(end + 1) : ""}`
}

/**
 * What a server's message has in quotes: data, perhaps cut short or reformatted, or names that may have come from a
 * value.
 */
export type Quoting = "data" | "names" | undefined

/** A server's message without the statement's values and literals, in time that grows with their length alone. */
export const redactMessage = (original: string, statement: Sent, syntax: Syntax, quoting: Quoting): string => {
  const whole = quoting === "data" ? hideQuoted(original) : original
  const message = whole.slice(0, LONGEST_MESSAGE)
  const folded = fold(message)
  const hidden = new Uint8Array(message.length)
  const positions = new Map<string, Array<number>>()
  for (let at = 0; at < message.length; at++) {
    const startsWord = !/\w/.test(message[at - 1] ?? "")
    for (let length = 1; length <= DISTINCTIVE && at + length <= message.length; length++) {
      if (length < DISTINCTIVE && (!startsWord || /\w/.test(message[at + length] ?? ""))) continue
      const key = folded.slice(at, at + length)
      const list = positions.get(key)
      if (list) list.push(at)
      else positions.set(key, [at])
    }
  }
  const names = quoting === "names" ? [...message.matchAll(/"([^"]+)"/g)] : []

  const hide = (given: string): void => {
    const found = positions.get(fold(given.slice(0, DISTINCTIVE)))
    const value = found ? fold(given.slice(0, LONGEST_MESSAGE)) : given
    for (const at of found ?? []) {
      if (hidden[at] && hidden[Math.min(at + value.length, message.length) - 1]) continue
      let length = 0
      while (length < value.length && folded[at + length] === value[length]) length++
      if (length >= Math.min(value.length, ENOUGH, message.length - at)) hidden.fill(1, at, at + length)
    }
    if (names.length === 0 || value.length > LONGEST_NAME) return
    const spelled = value.toLowerCase().replace(/["\s]/g, "")
    for (const { 0: quoted, 1: name, index } of names) {
      if (spelled.includes(name!.toLowerCase().replaceAll(" ", "")))
        hidden.fill(1, index + 1, index + quoted.length - 1)
    }
  }
  visitValues(statement.values, hide, new Set())
  visitLiterals(statement.text, syntax, hide)

  const cut = whole.length > message.length
  let shown = ""
  for (let at = 0; at < message.length - (cut ? DISTINCTIVE : 0); at++) {
    if (!hidden[at]) shown += message[at]
    else if (!hidden[at - 1]) shown += "?"
  }
  return cut ? `${shown}…` : shown
}
