// Reads the BEGIN, COMMIT and ROLLBACK in a text, for a sandbox, which must do something else in their place.
import type { Traits } from "./classify.js"
import { type Part, split } from "./split.js"
import { Scanner, type Syntax } from "./tokens.js"

/** A text that may open with BEGIN, may close with COMMIT or ROLLBACK, and has neither in between. */
export interface Script {
  readonly begins: boolean
  readonly ends: "commit" | "rollback" | undefined
  /** It ends `AND CHAIN`. */
  readonly chains: boolean
  /** It is one `SET TRANSACTION`. */
  readonly setsTerms: boolean
  /** What its BEGIN or SET TRANSACTION says, if it does. */
  readonly readOnly: boolean | undefined
  /** What is left of it: `undefined` if that is all of it, and empty if nothing is. Its statements keep their positions. */
  readonly body: string | undefined
  /** The tags with which PostgreSQL would answer the statements before and after the body. */
  readonly tags: readonly [first: string | undefined, last: string | undefined]
}

const WHOLE: Script = {
  begins: false,
  ends: undefined,
  chains: false,
  setsTerms: false,
  readOnly: undefined,
  body: undefined,
  tags: [undefined, undefined]
}

const begins = /^(begin(?! not atomic)|start transaction)\b/
const ends = /^(commit|end|rollback|abort)\b(?! (\w+ )?to\b)/
/** On MySQL, LOCAL means the session. */
const setsTerms: Record<Syntax, RegExp> = {
  postgres: /^set (local |session )?transaction( (?!snapshot)|_(isolation|deferrable) )/,
  mysql: /^set transaction /
}
/** For a text that cannot be split, as after `'it\'s'`. The server refuses a commit, unless one of these has removed its guard. */
const mayEscape: Record<Syntax, RegExp> = {
  postgres: /^\s*(begin|start)\b|\b(commit|rollback|abort|close|atomic)\b/i,
  mysql: /\bxa\s+end\b/i
}
const versionComment = /\/\*M?!/
const mayChangeSessionInComment = /\/\*M?!(?:(?!\*\/)[^])*(@|_lock)/i
const namesSavepoint = /^(savepoint|release|rollback (\w+ )?to)\b/
const twoPhase = /^(xa|prepare transaction \?|(commit|rollback) prepared)( |$)/

const LEVEL = "(serializable|repeatable read|read (un)?committed)"
const ISOLATION = `isolation level ${LEVEL}`
const ACCESS = "read (write|only)"
const PG_MODE = `(${ISOLATION}|${ACCESS}|(not )?deferrable)`
const PG_MODES = `${PG_MODE}(( ,)? ${PG_MODE})*`
const SNAPSHOT = "with consistent snapshot"
const CHAIN = "( and( no)? chain)?"
const anyOf = (...forms: Array<string>): RegExp => new RegExp(`^(${forms.join("|")})$`)
/** One of them, or both with a comma. */
const eitherOrBoth = (a: string, b: string): string => `(${a}( , ${b})?|${b}( , ${a})?)`

/** The server never sees these statements, so their syntax is checked here. */
const grammar: Record<Syntax, RegExp> = {
  postgres: anyOf(
    `(begin( work| transaction)?|start transaction)( ${PG_MODES})?`,
    `(commit|end|rollback|abort)( work| transaction)?${CHAIN}`,
    `set (local |session )?transaction ${PG_MODES}`,
    `set (local |session )?transaction_isolation (=|to) (serializable|['"]${LEVEL}['"])`,
    `set (local |session )?transaction_deferrable (=|to) ['"]?(on|off|true|false|yes|no|1|0)['"]?`
  ),
  mysql: anyOf(
    `begin( work)?|start transaction( ${eitherOrBoth(SNAPSHOT, ACCESS)})?`,
    `(commit|rollback)( work)?${CHAIN}( no release)?`,
    `set transaction ${eitherOrBoth(ISOLATION, ACCESS)}`
  )
}

const wordsOf = ({ text }: Part, syntax: Syntax): Array<string> => {
  const all: Array<string> = []
  for (const token = new Scanner(text, syntax); token.nextSignificant();)
    if (!token.is(";")) all.push(token.text.toLowerCase())
  return all
}

const saysReadOnly = (part: Part, syntax: Syntax): boolean | undefined => {
  const mode = wordsOf(part, syntax).findLast((word) => word === "only" || word === "write")
  return mode === undefined ? undefined : mode === "only"
}

/** Gives the reason instead, for a text that cannot be imitated. */
export const readScript = (text: string, traits: Traits, syntax: Syntax): Script | string => {
  if (syntax === "mysql" && (traits.isQuery ? mayChangeSessionInComment : versionComment).test(text))
    return "it cannot tell what the server does with a version comment"
  if (!traits.controlsTransaction && traits.verb !== "set") return WHOLE
  const parts = split(text, syntax)
  if (!parts)
    return traits.transaction === "unknown" && mayEscape[syntax].test(text)
      ? "it cannot tell whether this text commits"
      : WHOLE
  if (parts.some(({ head }) => twoPhase.test(head))) return "a two-phase commit cannot be undone"
  if (syntax === "mysql" && parts.length > 1 && traits.controlsTransaction)
    return "on MySQL, BEGIN, COMMIT, ROLLBACK and savepoints must be sent by themselves"
  if (parts.length > 1 && parts.some(({ head }) => namesSavepoint.test(head) || setsTerms[syntax].test(head)))
    return "SET TRANSACTION, and a statement that names a savepoint, must be sent by itself"
  const imitated = parts.filter(({ head }) => begins.test(head) || ends.test(head) || setsTerms[syntax].test(head))
  if (imitated.some((part) => !grammar[syntax].test(wordsOf(part, syntax).join(" "))))
    return "this is no form of BEGIN, COMMIT, ROLLBACK or SET TRANSACTION that it knows. Check its syntax"
  const [first, last] = [parts[0]!, parts.at(-1)!]
  if (parts.length === 1 && setsTerms[syntax].test(first.head))
    return { ...WHOLE, setsTerms: true, readOnly: saysReadOnly(first, syntax), body: "", tags: ["SET", undefined] }
  const [opens, closes] = [begins.test(first.head), ends.test(last.head)]
  const inner = parts.slice(Number(opens), parts.length - Number(closes))
  if (inner.some(({ head }) => begins.test(head) || ends.test(head)))
    return "this text begins or ends a transaction in its middle. Send that statement by itself"
  if (!opens && !closes) return WHOLE

  const end = closes ? (/^(commit|end)/.test(last.head) ? "commit" : "rollback") : undefined
  const start = opens ? text.indexOf(first.text) + first.text.length + 1 : 0
  return {
    begins: opens,
    ends: end,
    chains: closes && / and chain/.test(last.head),
    setsTerms: false,
    readOnly: opens ? saysReadOnly(first, syntax) : undefined,
    body:
      inner.length === 0 ? "" : " ".repeat(start) + text.slice(start, closes ? text.lastIndexOf(last.text) : undefined),
    tags: [opens ? (first.head.startsWith("start") ? "START TRANSACTION" : "BEGIN") : undefined, end?.toUpperCase()]
  }
}

/** The savepoint that a SAVEPOINT, RELEASE or ROLLBACK TO names, as the server reads it. */
export const savepointIn = (text: string, traits: Traits, syntax: Syntax): string | undefined => {
  if (!traits.single || !traits.controlsTransaction || traits.transaction !== "same") return undefined
  let name = ""
  for (const token = new Scanner(text, syntax); token.nextSignificant();) if (!token.is(";")) name = token.text
  if (syntax === "mysql") return name.replace(/[`"]/g, "").toLowerCase()
  return name.startsWith('"')
    ? name.slice(1, -1).replaceAll('""', '"')
    : name.replace(/[A-Z]/g, (letter) => letter.toLowerCase())
}
