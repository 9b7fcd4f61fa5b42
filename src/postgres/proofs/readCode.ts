// Reads the SQL of a statement, or the body of a function, for every name that the server could look up in it.
import { Scanner, type TokenKind, words } from "../../sqltext/tokens.js"

export interface Code {
  /** Every word. Any of them may name a table or a type. */
  readonly names: ReadonlySet<string>
  /** Those that are not plainly a table's or a qualifier. None, unless it has a sign of a cast. */
  readonly types: ReadonlySet<string>
  /** It may name a table. */
  readonly hasTable: boolean
  /** It may name a type that is not one of the commonest built-in ones. */
  readonly hasRareType: boolean
  /** Those before a bracket. */
  readonly calls: ReadonlySet<string>
  /** Those after a dot, since `row.f` can mean `f(row)`. */
  readonly fields: ReadonlySet<string>
  /** All its runs of the characters that operators are made of. */
  readonly operators: string
  /** The highest number after a `$`. */
  readonly parameters: number
  readonly writes: boolean
  readonly hasCast: boolean
  /** It has a collation, or a string such as `'now'`, whose meaning may depend on when it is parsed. */
  readonly hasOpenLiteral: boolean
  /** It calls `set_config` in any way other than `set_config('app.name', value, true)`, which ends with its transaction. */
  readonly setsForSession: boolean
}

interface Token {
  readonly kind: TokenKind
  /** A word in lower case. */
  readonly text: string
}

/** The first words of all the statements that are not queries or data changes. `DECLARE` is known by its `CURSOR`. */
const commands = words(`abort alter analyse analyze call checkpoint close cluster comment commit copy create deallocate
  discard do drop explain fetch grant import listen load lock move notify open prepare reassign refresh reindex release
  repack reset revoke rollback savepoint security set show start truncate unlisten vacuum wait`)
const beforeStatement = { sql: words(";"), plpgsql: words("; begin then else loop >") }
const beforeTable = words("from join into update using only")
const commonTypes = words("int integer bigint smallint numeric text varchar boolean uuid date timestamptz json jsonb")
const beforeString = words("select return then else when and or like exception notice")
const dynamicWords = words("execute cursor")
const writeWords = words("insert update delete merge share")
const localSetting = /^set_config \( '\w+\.[\w.]+' , [^ ]+ (:: \w+ )?, true \)/

/** The server folds only ASCII letters. */
const fold = (word: string): string => word.replace(/[A-Z]+/g, (letters) => letters.toLowerCase())

const tokenize = (sql: string): Array<Token> | undefined => {
  const tokens: Array<Token> = []
  for (const token = new Scanner(sql, "postgres"); token.nextSignificant();) {
    const { kind, text, start } = token
    // Names with escapes, as in U&"\0061" or "a""b", are not decoded.
    if (kind === "unsure" || (kind === "quotedName" && /[&"]/.test(sql[start - 1] ?? ""))) return undefined
    tokens.push({ kind, text: kind === "word" ? fold(text) : text })
  }
  return tokens
}

/** Whether a string here is plain text, whenever it is parsed: as in `nullif(f(), '')`, `current_setting('a')` or `j ->> 'a'`. */
const isPlainText = (text: string, [second, last]: ReadonlyArray<string>, next: string): boolean =>
  next !== "::" &&
  ((text === "''" && second === ")" && last === ",") ||
    (second === "current_setting" && last === "(") ||
    (/^[->]$/.test(second!) && last === ">"))

/** `undefined` if it has a command, builds SQL as it runs, or cannot be read with certainty. */
export const readCode = (sql: string, language: "sql" | "plpgsql"): Code | undefined => {
  const tokens = tokenize(sql)
  if (!tokens) return undefined
  const [names, types, calls, fields] = [new Set<string>(), new Set<string>(), new Set<string>(), new Set<string>()]
  let mayCast = false
  const flags = {
    parameters: 0,
    writes: false,
    hasCast: false,
    hasTable: false,
    hasRareType: false,
    hasOpenLiteral: false,
    setsForSession: false
  }
  const textAt = (index: number): string => tokens[index]?.text ?? ";"

  for (const [index, { kind, text }] of tokens.entries()) {
    const [last, next] = [textAt(index - 1), textAt(index + 1)]
    const isString = kind === "literal" && !/^\d/.test(text)
    flags.hasOpenLiteral ||= text === "collate" || (isString && !isPlainText(text, [textAt(index - 2), last], next))
    flags.hasCast ||= text === "::" || text === "cast"
    mayCast ||= isString || text === "::" || text === "("
    if (kind === "symbol" && text[0] === "$") flags.parameters = Math.max(flags.parameters, Number(text.slice(1)))
    if (kind !== "word" && kind !== "quotedName") continue

    const isCommand = commands.has(text) && beforeStatement[language].has(last) && !/^[:=.]$/.test(next)
    // In PL/pgSQL an INTO fills variables. In SQL it makes a table.
    const makesTable = text === "into" && language === "sql" && last !== "insert" && last !== "merge"
    if (isCommand || makesTable || dynamicWords.has(text)) return undefined
    const name = kind === "word" ? text : text.slice(1, -1)
    names.add(name)
    flags.hasTable ||= beforeTable.has(text) || text === "table" || text === "declare"
    const isType = last === "::" || last === "as" || (/^\w?['$]/.test(next) && !beforeString.has(text))
    flags.hasRareType ||= text === "declare" || (isType && (next === "." || !commonTypes.has(text)))
    // `IS DISTINCT FROM email 'a'` and `IS DISTINCT FROM email(x)` are casts.
    const lead = last === "." ? index - 3 : index - 1
    const isTable =
      beforeTable.has(textAt(lead)) && (textAt(lead) === "into" || (next !== "(" && !/^\w?['$]/.test(next)))
    if (!isTable && next !== ".") types.add(name)
    if (next === "(") calls.add(name)
    else if (last === ".") fields.add(name)
    flags.writes ||= writeWords.has(text)
    if (name !== "set_config") continue
    const call = tokens.slice(index, index + 10).map((token) => token.text)
    flags.setsForSession ||= !localSetting.test(call.join(" "))
  }
  if (!mayCast) types.clear()
  return { names, types, calls, fields, operators: sql.match(/[-+*/<>=~!@#%^&|`?]+/g)?.join(" ") ?? "", ...flags }
}

/** Whether two texts differ only in white space and comments, as a statement does after a tracer has tagged it. */
export const haveSameTokens = (first: string, second: string): boolean => {
  const [one, other] = [new Scanner(first, "postgres"), new Scanner(second, "postgres")]
  while (one.nextSignificant()) {
    if (!other.nextSignificant() || one.kind === "unsure" || one.text !== other.text) return false
  }
  return !other.nextSignificant()
}
