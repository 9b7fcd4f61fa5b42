import { Scanner, type Syntax } from "./tokens.js"

/** One statement of a text. */
export interface Part {
  readonly text: string
  /** Its first few tokens, with a space between them and words in lower case. */
  readonly head: string
}

const HEAD_LENGTH = 5

/** The statements of a text, or `undefined` where only the server can tell how it divides. */
export const split = (sql: string, syntax: Syntax): Array<Part> | undefined => {
  const parts: Array<Part> = []
  const semicolon = sql.indexOf(";")
  const isSingle = semicolon < 0 || sql.slice(semicolon + 1).trim() === ""
  let head: Array<string> = []
  let start = 0
  const endPart = (end: number): void => {
    if (head.length > 0) parts.push({ text: sql.slice(start, end), head: head.join(" ") })
    head = []
    start = end + 1
  }

  for (const token = new Scanner(sql, syntax); token.nextSignificant();) {
    if (token.kind === "unsure" && (!isSingle || head.length === 0)) return undefined
    if (token.is(";")) endPart(token.start)
    else if (head.length < HEAD_LENGTH) head.push(token.kind === "word" || token.kind === "symbol" ? token.folded : "?")
    else if (isSingle) break
  }
  endPart(sql.length)
  // The body of a routine has semicolons of its own.
  const hasBody = syntax === "mysql" || /\batomic\b/i.test(sql)
  return hasBody && parts.some(({ head }, index) => index > 0 && /^end\b/.test(head)) ? undefined : parts
}

/** The first word of a text, even of one that cannot be split. */
export const firstWord = (sql: string, syntax: Syntax): string => {
  const token = new Scanner(sql, syntax)
  while (token.nextSignificant()) if (!token.is(";")) return token.is("(") ? "select" : token.folded.slice(0, 20)
  return ""
}
