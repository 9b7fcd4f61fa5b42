/** How one family of servers spells SQL. */
export interface Syntax {
  readonly lexer: RegExp
  /** The first words of statements that leave nothing behind in the session. `set-local` stands for `SET LOCAL`. */
  readonly plainVerbs: ReadonlySet<string>
  /** The symbol that starts a session variable. */
  readonly variableMark?: string
}

export interface Token {
  /** `unsure` is the rest of a text whose reading depends on the server's settings. */
  readonly kind: "gap" | "literal" | "word" | "quotedName" | "symbol" | "unsure"
  readonly text: string
}

// A string that ends in a backslash ends there or runs on, depending on the settings. It matches as `unsure`.
export const quoted = (mark: string): string => String.raw`${mark}[^${mark}]*${mark}(?<!\\${mark})`

export const makeLexer = (parts: { gap: string; literal: string; quotedName: string; unsure: string }): RegExp =>
  new RegExp(
    [
      String.raw`(?<gap>\s+|${parts.gap})`,
      String.raw`(?<literal>${parts.literal}|\d[\w.]*)`,
      String.raw`(?<word>[A-Za-z_\u0080-\uffff][\w$\u0080-\uffff]*)`,
      `(?<quotedName>${parts.quotedName})`,
      String.raw`(?<unsure>(?:${parts.unsure}|['"]|/\*)[^]*)`,
      String.raw`\$\d+|::|@@|[^]`
    ].join("|"),
    "g"
  )

const kinds = ["gap", "literal", "word", "quotedName", "unsure"] as const

export function* tokenize(sql: string, syntax: Syntax): Generator<Token> {
  for (const { 0: text, groups } of sql.matchAll(syntax.lexer)) {
    yield { kind: kinds.find((kind) => groups![kind] !== undefined) ?? "symbol", text }
  }
}

const LONGEST_SHOWN = 300

/** The statement without its literals and comments, short enough for a log line. */
export const redact = (sql: string, syntax: Syntax): string => {
  let shown = ""
  for (const { kind, text } of tokenize(sql, syntax)) {
    if (kind === "unsure" || shown.length > LONGEST_SHOWN) return `${shown}…`
    const standIn = kind === "gap" ? " " : kind === "literal" ? "?" : undefined
    if (!standIn || !shown.endsWith(standIn)) shown += standIn ?? text
  }
  return shown.trim()
}
