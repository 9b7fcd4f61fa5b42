// Recognises a MySQL SELECT that can run no stored code unless one of its tables is a view. It accepts a small part of
// the grammar, which all supported servers read in the same way, and refuses everything else.
import { words } from "./tokens.js"

/** A table that a read names. */
export interface TableUse {
  /** `table` or `schema.table`, without quotes. */
  readonly name: string
  /** Where an index hint would go: after the name and its alias. */
  readonly end: number
}

/** The statement, or a part of it in brackets. */
interface Level {
  /** In `from`, a comma leads to a table. `arguments` are those of a function that has FROM among them. */
  clause: "columns" | "from" | "arguments" | "other"
  readonly tablesBefore: number
}

const GAP = String.raw`[ \t\r\n]|/\*(?![!+]|M!)(?:[^*/\0]|\*(?!/)|/(?!\*))*\*/`
const PART = String.raw`(?:[a-z_]\w*|\x60[ -_a-~]+\x60)`
const NAME = String.raw`${PART}(?:\.${PART})*(?:\.\*)?`
/** With ANSI_QUOTES, double quotes make a name, in which a backslash escapes nothing. */
const STRING = String.raw`'(?:[^'\\]|\\[^])*'|"[^"\\]*"`
const NUMBER = String.raw`(?:0x[\da-f]+|\d+(?:\.\d+)?(?:e[+-]?\d+)?)(?![\w.])`
/** There is no `@`, so there are no variables. */
const SYMBOL = String.raw`[(),=<>!+*%&|^~?]|-(?!-)|/(?!\*)`
/** The last alternative is the end of the text. */
const token = new RegExp(String.raw`(?:${GAP})*(?:(${NAME})|(${STRING}|${NUMBER}|${SYMBOL})|;?[ \t\r\n]*$)`, "iy")

const beginsWithSelect = new RegExp(String.raw`^(?:${GAP})*select\b`, "i")
const tableName = /^([\w-]+\.)?[\w-]+$/

/** These store something or name tables in other ways. The last three would make the guard's index hint matter. */
const refusedWords = words("into procedure with table values lateral group distinct distinctrow")
const endsFrom = words("where order having limit")
const joins = words("join straight_join")
const followsTable = new Set([
  ...words(") , union for lock inner left right cross natural on using"),
  ...endsFrom,
  ...joins,
  ""
])
/** A server may read one of these before a dot as the keyword. */
const keywords = new Set([...refusedWords, ...followsTable, "select", "from"])

/** Reserved words, which no stored function can be called without quotes. */
const beforeBracket = words(`all and as between binary by case char decimal div else exists from having in interval join
  like not on or over select then union using when where xor`)
const takesFrom = words("extract substr substring trim")
/** Built into MariaDB 10.5 and MySQL 8.0, where they hide any stored function of the same name. None touches the session. */
const builtIns = words(`abs ascii avg bin bit_and bit_or cast ceil ceiling char_length character_length coalesce concat
  concat_ws connection_id conv convert convert_tz count crc32 curdate current_date current_time current_timestamp curtime
  database date date_add date_format date_sub datediff day dayname dayofmonth dayofweek dayofyear dense_rank elt exp
  extract field find_in_set first_value floor format from_base64 from_unixtime greatest group_concat hex hour if ifnull
  inet_aton inet_ntoa instr isnull json_array json_arrayagg json_contains json_contains_path json_extract json_keys
  json_length json_object json_objectagg json_quote json_type json_unquote json_valid json_value lag last_day last_value
  lcase lead least left length ln locate log lower lpad ltrim max min minute mod month monthname now ntile nullif pow
  power quarter rank repeat replace reverse right round row_number rpad rtrim second sha2 sign sqrt str_to_date strcmp
  substr substring substring_index sum time time_to_sec timediff timestamp timestampadd timestampdiff to_base64 to_days
  trim truncate ucase unhex unix_timestamp upper utc_date utc_timestamp uuid week weekday year yearweek`)

/** Steps through a text, and looks one token ahead. */
class Reader {
  /** In lower case if it is a name. Empty at the end of the text, and `undefined` for what is not accepted. */
  next: string | undefined = ""
  /** `next` as it was written, if it is a name or keyword. */
  nextName: string | undefined = undefined
  /** Where the token before `next` ends. */
  end = 0
  private nextEnd = 0

  constructor(private readonly text: string) {
    this.take()
  }

  take(): string | undefined {
    const taken = this.next
    token.lastIndex = this.end = this.nextEnd
    const match = token.exec(this.text)
    this.nextEnd = token.lastIndex
    this.nextName = match?.[1]
    this.next = match ? (match[1]?.toLowerCase() ?? match[2] ?? "") : undefined
    const dot = this.nextName?.indexOf(".") ?? -1
    if (dot > 0 && keywords.has(this.next!.slice(0, dot))) this.next = undefined
    return taken
  }

  is(expected: string): boolean {
    return this.next === expected
  }

  /** After a space, even `count (x)` can be a stored function. */
  get touchesBracket(): boolean {
    return this.text[this.end] === "("
  }
}

const readTable = (reader: Reader): TableUse | undefined => {
  const name = reader.nextName?.replaceAll("`", "")
  if (!name || !tableName.test(name) || keywords.has(reader.take() ?? "")) return undefined
  if (reader.is("as")) reader.take()
  if (reader.nextName && !keywords.has(reader.next ?? "")) reader.take()
  return reader.next !== undefined && followsTable.has(reader.next) ? { name, end: reader.end } : undefined
}

/**
 * Gives every table of a SELECT that has no variable, no INTO and only built-in functions. Gives `undefined` for any
 * other text. A backslash must be an escape in the session's strings.
 */
export const tablesOfPlainRead = (text: string): ReadonlyArray<TableUse> | undefined => {
  if (!beginsWithSelect.test(text)) return undefined
  const reader = new Reader(text)
  const tables: Array<TableUse> = []
  const outer: Array<Level> = []
  let level: Level = { clause: "other", tablesBefore: 0 }
  let last = ""
  for (;;) {
    // The server may take "a" or 0X1 for a name too.
    const isName = reader.nextName !== undefined || /^["\d]/.test(reader.next ?? "")
    const word = reader.take()
    if (word === "") return outer.length === 0 ? tables : undefined
    if (word === undefined || refusedWords.has(word)) return undefined
    if (isName && reader.is("(") && !beforeBracket.has(word) && !(reader.touchesBracket && builtIns.has(word)))
      return undefined
    // FOR may lock rows. It may not draw from a sequence, as in NEXT VALUE FOR.
    if (word === "for" && (last === "value" || !(reader.is("update") || reader.is("share")))) return undefined

    if (word === "(") {
      outer.push(level)
      level = { clause: takesFrom.has(last) ? "arguments" : "other", tablesBefore: tables.length }
    } else if (word === ")") {
      const hasTables = tables.length > level.tablesBefore
      if (outer.length === 0) return undefined
      level = outer.pop()!
      // A column with no alias is named after its text, which would include the hint.
      if (hasTables && level.clause === "columns" && !reader.is("as")) return undefined
    } else if (word === "select") level.clause = "columns"
    else if (endsFrom.has(word)) level.clause = "other"
    else if (
      joins.has(word) ||
      (word === "from" ? level.clause !== "arguments" : word === "," && level.clause === "from")
    ) {
      if (level.clause !== (word === "from" ? "columns" : "from")) return undefined
      level.clause = "from"
      if (reader.is("(")) {
        reader.take()
        if (!reader.is("select")) return undefined
        outer.push(level)
        level = { clause: "other", tablesBefore: tables.length }
      } else {
        const table = readTable(reader)
        if (!table) return undefined
        tables.push(table)
      }
    }
    last = word
  }
}
