// One proof, from top to bottom. It runs in a read-only transaction of its own, and never runs the statement.
import type { TextRow } from "../../session/Wire.js"
import { closeStatement, withName } from "../protocol/messages.js"
import { type Step, step } from "../protocol/Request.js"
import { asking, type Send } from "./catalog.js"
import type { Effect } from "./compiledFunctions.js"
import { Reach } from "./Reach.js"
import type { Code } from "./readCode.js"
import { readsByKey, UNIQUE_KEYS } from "./readsByKey.js"
import { draftGuard, type GuardText } from "./SchemaGuard.js"
import type { Scope } from "./scope.js"

/** A statement that has repeated. */
export interface Candidate {
  readonly code: Code
  /** As its caller sent it, with the types of its parameters. */
  readonly parse: Buffer
  readonly scope: Scope | undefined
}

export interface Finding {
  readonly guard: GuardText
  readonly effects: ReadonlySet<Effect>
  /** It is a read that gives the same rows, as quickly, when it is kept prepared. */
  readonly mayStayPrepared: boolean
}

const NAME = "effect_connection_pool_proof"
const BEGIN = step("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
// The proof gives way to a migration at once.
const SET_UP = `SELECT current_setting('default_transaction_isolation'), set_config('lock_timeout', '20ms', true),
  set_config('plan_cache_mode', 'force_generic_plan', true)`
const LOCKS = "SELECT relation, mode FROM pg_lock_status() WHERE pid = pg_backend_pid() AND locktype = 'relation'"
const PARAMETERS = `SELECT cardinality(parameter_types) FROM pg_catalog.pg_prepared_statements WHERE name = '${NAME}'`

const after = (bytes: ReadonlyArray<Buffer>, next: Step): Step => ({
  ...next,
  bytes: Buffer.concat([...bytes, next.bytes])
})

const hasOnePlan = async (send: Send, { parse }: Candidate, reach: Reach): Promise<boolean> => {
  const [counts, indexes, plans]: Array<Array<TextRow>> = [[], [], []]
  await send([
    after([closeStatement(NAME), withName(parse, NAME)], asking(counts!, PARAMETERS)),
    asking(indexes!, UNIQUE_KEYS, [...reach.relations.keys()])
  ])
  const values = Array.from({ length: Number(counts![0]![0]) }, () => "NULL").join(", ")
  await send([asking(plans!, `EXPLAIN (FORMAT JSON) EXECUTE ${NAME}${values && `(${values})`}`)])
  return readsByKey(plans![0]![0]!, indexes!)
}

/** `undefined` if the statement may change the session. The caller ends the transaction. */
export const prove = async (send: Send, candidate: Candidate, canPrepare: boolean): Promise<Finding | undefined> => {
  const { code, parse, scope } = candidate
  // To parse a statement, the server locks every table and view in it, also those behind its views and policies.
  const [settings, locks, expected]: Array<Array<TextRow>> = [[], [], []]
  await send([BEGIN, asking(settings!, SET_UP), ...(scope ? [scope.apply] : []), after([parse], asking(locks!, LOCKS))])
  if (settings![0]![0] !== "read committed") return undefined

  const reach = new Reach(code, locks!)
  if (!(await reach.explore(send))) return undefined

  const parsed = locks!.flatMap(([id]) => reach.relations.get(Number(id)) ?? [])
  const draft = draftGuard(reach, [...new Set(parsed)])
  await send([asking(expected!, draft.question)])
  const [names, definitions] = expected![0]!

  const { effects, mayFreeze } = reach
  const onlyReads = !effects.has("writes") && !effects.has("draws")
  const mayStayPrepared = canPrepare && onlyReads && !mayFreeze && (await hasOnePlan(send, candidate, reach))
  return { guard: draft.text(names!, definitions!), effects, mayStayPrepared }
}
