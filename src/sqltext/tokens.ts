/** How one family of servers spells SQL. */
export type Syntax = "postgres" | "mysql"

/** `unsure` is the rest of a text whose reading depends on the server's settings. */
export type TokenKind = "gap" | "literal" | "word" | "quotedName" | "symbol" | "unsure"

const isSpace = (code: number): boolean => code <= 32
const isDigit = (code: number): boolean => code >= 48 && code <= 57
const isLetter = (code: number): boolean => ((code | 32) >= 97 && (code | 32) <= 122) || code === 95 || code > 127
const continuesWord = (code: number): boolean => isLetter(code) || isDigit(code) || code === 36
const continuesNumber = (code: number): boolean => isLetter(code) || isDigit(code) || code === 46

const dollarTag = /\$(?:[A-Za-z_\u0080-\uffff][\w\u0080-\uffff]*)?\$/y

/** Steps through a text. It makes no object for a token, because statements can be megabytes long. */
export class Scanner {
  kind: TokenKind = "gap"
  start = 0
  end = 0

  constructor(
    private readonly sql: string,
    private readonly syntax: Syntax
  ) {}

  get text(): string {
    return this.sql.slice(this.start, this.end)
  }

  /** Words in lower case. A quoted name keeps its quotes, so it is never taken for a keyword. */
  get folded(): string {
    return this.kind === "word" ? this.text.toLowerCase() : this.text
  }

  is(symbol: string): boolean {
    return this.kind === "symbol" && this.sql[this.start] === symbol
  }

  /** Moves to the next token that is not white space or a comment. */
  nextSignificant(): boolean {
    while (this.next()) if (this.kind !== "gap") return true
    return false
  }

  next(): boolean {
    const { sql } = this
    const at = (this.start = this.end)
    if (at >= sql.length) return false
    const code = sql.charCodeAt(at)
    const postgres = this.syntax === "postgres"
    if (isSpace(code)) return this.take("gap", this.skip(at, isSpace))
    if (isDigit(code)) return this.take("literal", this.skip(at, continuesNumber))
    if (postgres && (code | 32) === 101 && sql[at + 1] === "'") return this.take("literal", this.escapedEnd(at + 2))
    if (isLetter(code)) return this.take("word", this.skip(at, continuesWord))
    switch (sql[at]) {
      case "'":
        return this.take("literal", this.stringEnd(at))
      case '"':
        return postgres ? this.take("quotedName", this.after('"', at + 1)) : this.take("literal", this.stringEnd(at))
      case "`":
        return postgres ? this.take("symbol", at + 1) : this.take("quotedName", this.after("`", at + 1))
      case "#":
        return postgres ? this.take("symbol", at + 1) : this.take("gap", this.lineEnd(at))
      case "-":
        return sql[at + 1] === "-" && (postgres || !(sql.charCodeAt(at + 2) > 32))
          ? this.take("gap", this.lineEnd(at))
          : this.take("symbol", at + 1)
      case "/":
        return sql[at + 1] === "*" ? this.take("gap", this.commentEnd(at)) : this.take("symbol", at + 1)
      case "$":
        if (!postgres || isDigit(sql.charCodeAt(at + 1))) return this.take("symbol", this.skip(at, isDigit))
        dollarTag.lastIndex = at
        return this.take("literal", dollarTag.test(sql) ? this.dollarEnd(at, dollarTag.lastIndex) : -1)
      default:
        return this.take("symbol", (code === 58 || code === 64) && sql.charCodeAt(at + 1) === code ? at + 2 : at + 1)
    }
  }

  /** An `end` of -1 means that the token's end cannot be told. */
  private take(kind: TokenKind, end: number): true {
    this.kind = end < 0 ? "unsure" : kind
    this.end = end < 0 ? this.sql.length : end
    return true
  }

  private skip(at: number, continues: (code: number) => boolean): number {
    let end = at + 1
    while (end < this.sql.length && continues(this.sql.charCodeAt(end))) end++
    return end
  }

  private after(mark: string, from: number): number {
    const found = this.sql.indexOf(mark, from)
    return found < 0 ? -1 : found + mark.length
  }

  private lineEnd(at: number): number {
    return this.skip(at, this.syntax === "postgres" ? (code) => code !== 10 && code !== 13 : (code) => code !== 10)
  }

  private dollarEnd(at: number, bodyStart: number): number {
    return this.after(this.sql.slice(at, bodyStart), bodyStart)
  }

  /** After an odd number of backslashes a string ends or runs on, depending on the server's settings. */
  private stringEnd(at: number): number {
    const end = this.after(this.sql[at]!, at + 1)
    let backslashes = 0
    while (end > 0 && this.sql[end - 2 - backslashes] === "\\") backslashes++
    return backslashes % 2 === 0 ? end : -1
  }

  private escapedEnd(bodyStart: number): number {
    const { sql } = this
    for (let at = bodyStart; at < sql.length; at++) {
      if (sql[at] === "\\" || (sql[at] === "'" && sql[at + 1] === "'")) at++
      else if (sql[at] === "'") return at + 1
    }
    return -1
  }

  private commentEnd(at: number): number {
    const { sql } = this
    // MySQL runs what is inside /*! and /*M! comments, if its version is high enough.
    if (this.syntax === "mysql") return /^M?!/.test(sql.slice(at + 2, at + 4)) ? -1 : this.after("*/", at + 2)
    const marks = /\/\*|\*\//g
    marks.lastIndex = at
    for (let depth = 0, mark = marks.exec(sql); mark; mark = marks.exec(sql)) {
      depth += mark[0] === "/*" ? 1 : -1
      if (depth === 0) return marks.lastIndex
    }
    return -1
  }
}

export const words = (list: string): ReadonlySet<string> => new Set(list.trim().split(/\s+/))
