// What the functions do whose code the pool cannot read: PostgreSQL's own, and those of extensions.
import { words } from "../../sqltext/tokens.js"

/**
 * - `reads`: it changes nothing, so it can run twice.
 * - `writes`: what it does ends with its transaction, or is stored by it.
 * - `draws`: it also leaves a sequence's `currval` in the session.
 */
export type Effect = "reads" | "writes" | "draws"

const reading = words(`clock_timestamp current_query gen_random_uuid pg_backend_pid pg_column_size pg_is_in_recovery
  pg_sleep pg_trigger_depth pg_typeof random timeofday uuidv4 uuidv7`)
const writing = words(`pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_try_advisory_xact_lock
  pg_try_advisory_xact_lock_shared pg_notify pg_current_xact_id txid_current`)
/** These are STABLE, yet they show the session's state, run a query, or check a value of any type. */
const doubtful = /^(pg|txid)_|_to_xml|_(in|recv|validator)$/

/** `undefined` for one that may do anything. */
export const effectOfBuiltIn = (name: string, volatility: string): Effect | undefined => {
  if (name === "nextval") return "draws"
  if (writing.has(name)) return "writes"
  return reading.has(name) || volatility === "i" || (volatility === "s" && !doubtful.test(name)) ? "reads" : undefined
}

/** Of uuid-ossp, pgcrypto, unaccent, pg_trgm and moddatetime, by their names in C. */
const readingSymbols = words(`uuid_generate_v4 pg_random_uuid unaccent_dict similarity_op word_similarity_op
  word_similarity_commutator_op strict_word_similarity_op strict_word_similarity_commutator_op moddatetime`)

/** Only a superuser can install a function in C, so its IMMUTABLE is believed. */
export const effectOfExtension = (symbol: string, volatility: string): Effect | undefined =>
  volatility === "i" || readingSymbols.has(symbol) ? "reads" : undefined
