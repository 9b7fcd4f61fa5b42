import { type Syntax, tokenize } from "./tokens.js"

/** What the text of a statement shows. Whatever is in doubt counts against it. */
export interface Traits {
  /** It leaves nothing behind in the session, so the connection needs no reset. */
  readonly plain: boolean
  /** It may change data, or lock rows. */
  readonly writes: boolean
  /** It is a single query or data change, as opposed to a script or a utility command. */
  readonly single: boolean
}

export const unknownTraits: Traits = { plain: false, writes: true, single: false }

export const words = (list: string): ReadonlySet<string> => new Set(list.trim().split(/\s+/))

const queryVerbs = words("select with values table insert update delete merge replace")
const writeWords = words("insert update delete merge replace share lock")
const beforeInto = words("insert merge replace ignore")
const sessionWords = words("pg_temp pg_settings")

/** Keywords that a bracket may follow, and built-in functions that touch no session state. */
const harmless = words(`
  all and any array as between by case cast conflict cube distinct else except exists filter from group having ilike in
  index intersect interval is join key lateral like limit materialized not offset on or over partition returning rollup
  row select set sets some then union using value values when where
  abs age array_agg array_append array_length array_position array_remove array_to_string avg bool_and bool_or
  cardinality ceil ceiling char_length clock_timestamp coalesce concat concat_ws convert count curdate current_database
  current_setting current_timestamp date date_add date_format date_part date_sub date_trunc datediff decode dense_rank
  encode extract first_value floor from_unixtime gen_random_uuid generate_series greatest group_concat hex if ifnull
  json_agg json_array json_array_elements json_arrayagg json_build_array json_build_object json_contains json_extract
  json_object json_object_agg json_set json_unquote jsonb_agg jsonb_array_elements jsonb_build_array jsonb_build_object
  jsonb_object_agg jsonb_set lag last_value lead least left length lower lpad ltrim make_interval max md5 min mod now
  nullif plainto_tsquery position power rand random rank regexp_replace repeat replace right round row_number
  row_to_json rpad rtrim split_part sqrt string_agg string_to_array substr substring sum timestampdiff to_char to_date
  to_json to_jsonb to_timestamp to_tsquery to_tsvector trim trunc ts_rank unhex unix_timestamp unnest upper uuid
  version websearch_to_tsquery
  connection_id pg_advisory_xact_lock pg_backend_pid pg_notify pg_sleep pg_try_advisory_xact_lock sleep`)

const read = (sql: string, syntax: Syntax, alsoHarmless: ReadonlySet<string>): Traits => {
  let writes = false
  let statements = 0
  let verb = ""
  /** The two tokens before this one; a quoted name keeps its quotes, so it matches no list. */
  let [last, beforeLast] = [";", ""]
  let lastIsName = false
  /** Inside the table name after INTO, where a bracket opens a list of columns. */
  let inTarget = false

  for (const token of tokenize(sql, syntax)) {
    if (token.kind === "gap") continue
    if (token.kind === "unsure") return unknownTraits
    const text = token.kind === "word" ? token.text.toLowerCase() : token.text
    const isName = token.kind === "word" || token.kind === "quotedName"
    if (last === ";" && text !== ";") {
      statements++
      verb = text === "(" ? "select" : text
      if (!syntax.plainVerbs.has(verb) && verb !== "set") return unknownTraits
    } else if (last === "set" && beforeLast === ";" && !syntax.plainVerbs.has(`set-${text}`)) {
      return unknownTraits
    }
    if (text === "(" && lastIsName && !inTarget && beforeLast !== "as" && beforeLast !== "::") {
      const name = last.replace(/^["`]|["`]$/g, "")
      if (alsoHarmless.has(name)) writes = true
      else if (!harmless.has(last) || beforeLast === ".") return unknownTraits
    }
    if (text === syntax.variableMark) return unknownTraits
    if ((text === "into" && !beforeInto.has(last)) || sessionWords.has(text)) return unknownTraits
    writes ||= writeWords.has(text)
    inTarget = (isName && last === "into") || (inTarget && (text === "." || last === "."))
    beforeLast = last
    last = text
    lastIsName = isName
  }
  return { plain: true, writes, single: statements === 1 && queryVerbs.has(verb) }
}

const MOST_REMEMBERED = 1_000
const LONGEST_REMEMBERED = 10_000

/** Services repeat their statements, so the answers are remembered. */
export const makeClassifier = (syntax: Syntax, harmlessFunctions: Iterable<string>): ((sql: string) => Traits) => {
  const alsoHarmless = new Set([...harmlessFunctions].flatMap((name) => [name, name.toLowerCase()]))
  const known = new Map<string, Traits>()
  return (sql) => {
    let traits = known.get(sql)
    if (traits) return traits
    traits = read(sql, syntax, alsoHarmless)
    if (known.size >= MOST_REMEMBERED) known.clear()
    if (sql.length <= LONGEST_REMEMBERED) known.set(sql, traits)
    return traits
  }
}
