import { Scanner, type Syntax, words } from "./tokens.js"

/** What a reading of every token shows. Triggers, views and defaults can do more. */
export interface Contents {
  /** It calls a function that is not known to be harmless, or names something that belongs to the session. */
  readonly mayChangeSession: boolean
  readonly callsRoutine: boolean
  /** It changes data or locks rows. */
  readonly writes: boolean
  /** It takes a lock that belongs to the session, and gives none back. */
  readonly takesLock: boolean
  /** It calls `currval` or `lastval`. */
  readonly callsCurrval: boolean
  /** It calls `nextval`, or a routine that may. */
  readonly draws: boolean
  /** It has a `$1`. */
  readonly hasPlaceholder: boolean
}

const writeWords = words("insert update delete merge replace share lock")
const beforeInto = words("insert merge replace ignore")
const sessionWords = words("pg_temp pg_settings")
export const lockFunction = /\b(pg_(try_)?advisory_lock(_shared)?|get_lock)\b/i
const unlockFunction = /^(pg_advisory_unlock|release_(all_)?lock)/

const lastValueFunctions = words("currval lastval")

/** What is assumed of a text that cannot be read to its end. */
const unsure: Contents = {
  mayChangeSession: true,
  callsRoutine: true,
  writes: true,
  takesLock: false,
  callsCurrval: false,
  draws: true,
  hasPlaceholder: true
}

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

export const readContents = (sql: string, syntax: Syntax, alsoHarmless: ReadonlySet<string>): Contents => {
  let [mayChangeSession, callsRoutine, writes, locks, unlocks] = [false, false, false, false, false]
  let [callsCurrval, draws, hasPlaceholder] = [false, false, false]
  let [last, beforeLast] = ["", ""]
  let lastIsName = false
  /** Inside the table name after INTO, where a bracket opens a list of columns. */
  let inTarget = false

  for (const token = new Scanner(sql, syntax); token.nextSignificant();) {
    if (token.kind === "unsure") return unsure
    const text = token.kind === "literal" ? "?" : token.folded
    const isName = token.kind === "word" || token.kind === "quotedName"
    if (text === "(" && lastIsName && !inTarget && beforeLast !== "as" && beforeLast !== "::") {
      const name = last.replace(/^["`]|["`]$/g, "")
      const isUnknown = !alsoHarmless.has(name) && (!harmless.has(last) || beforeLast === ".")
      const [isLock, isUnlock] = [lockFunction.test(name), unlockFunction.test(name)]
      mayChangeSession ||= isUnknown
      callsRoutine ||= isUnknown && !isLock && !isUnlock && name !== "set_config"
      writes ||= alsoHarmless.has(name)
      callsCurrval ||= lastValueFunctions.has(name)
      draws ||=
        (isUnknown || alsoHarmless.has(name)) && !lastValueFunctions.has(name) && name !== "pg_get_serial_sequence"
      locks ||= isLock
      unlocks ||= isUnlock
    }
    mayChangeSession ||= (text === "into" && !beforeInto.has(last)) || sessionWords.has(text)
    mayChangeSession ||= text === "@" && syntax === "mysql"
    writes ||= writeWords.has(text)
    hasPlaceholder ||= token.kind === "symbol" && text[0] === "$"
    inTarget = (isName && last === "into") || (inTarget && (text === "." || last === "."))
    beforeLast = last
    last = text
    lastIsName = isName
  }
  return { mayChangeSession, callsRoutine, writes, takesLock: locks && !unlocks, callsCurrval, draws, hasPlaceholder }
}
