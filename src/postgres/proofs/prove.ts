// One proof, from top to bottom. It runs in a read-only transaction of its own, and never runs the statement.
import { closeStatement, parameterTypesOf, withName } from "../protocol/messages.js"
import { type Step, step } from "../protocol/Request.js"
import { asking, type Rows, type Send } from "./catalog.js"
import { draftGuard, type GuardSql } from "./guardSql.js"
import { Reach } from "./Reach.js"
import type { Code } from "./readCode.js"
import { INDEXES, readsByKey } from "./readsByKey.js"
import type { Scope } from "./scope.js"

/** A statement that has repeated. */
export interface Candidate {
  readonly code: Code
  /** As its caller sent it, with the types of its parameters. */
  readonly parse: Buffer
  readonly scope: Scope | undefined
}

export interface Finding {
  readonly sql: GuardSql
  /** These two are as in `SchemaGuard`. */
  readonly watchesCode: boolean
  readonly smallestTable: number
  /** These two are as in `Proof`. */
  readonly onlyReads: boolean
  readonly draws: boolean
  /** It is a read that gives the same rows, as quickly, when it is kept prepared. */
  readonly mayStayPrepared: boolean
}

const NAME = "effect_connection_pool_proof"
const BEGIN = step("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
// The proof gives way to a migration at once.
const SET_UP = `SELECT current_setting('default_transaction_isolation'), set_config('lock_timeout', '20ms', true),
  set_config('plan_cache_mode', 'force_generic_plan', true)`
const LOCKS = "SELECT relation, mode FROM pg_lock_status() WHERE pid = pg_backend_pid() AND locktype = 'relation'"

const after = (bytes: ReadonlyArray<Buffer>, next: Step): Step => ({
  ...next,
  bytes: Buffer.concat([...bytes, next.bytes])
})

/** Asks for the plan that the statement would have for all values, and for the keys of its tables. */
const explaining = ({ code, parse }: Candidate, reach: Reach, plans: Rows, indexes: Rows): Array<Step> => {
  const count = Math.max(code.parameters, parameterTypesOf(parse).length)
  const values = count > 0 ? `(${Array<string>(count).fill("NULL").join(", ")})` : ""
  return [
    after(
      [closeStatement(NAME), withName(parse, NAME)],
      asking(plans, `EXPLAIN (FORMAT JSON, VERBOSE) EXECUTE ${NAME}${values}`)
    ),
    after([closeStatement(NAME)], asking(indexes, INDEXES, [...reach.relations.keys()]))
  ]
}

/** `undefined` if the statement may change the session. The caller ends the transaction. */
export const prove = async (send: Send, candidate: Candidate, canPrepare: boolean): Promise<Finding | undefined> => {
  const { code, parse, scope } = candidate
  // To parse a statement, the server locks every table and view in it, also those behind its views and policies.
  const [settings, locks, expected, plans, indexes]: [Rows, Rows, Rows, Rows, Rows] = [[], [], [], [], []]
  await send([BEGIN, asking(settings, SET_UP), ...(scope ? [scope.apply] : []), after([parse], asking(locks, LOCKS))])
  if (settings[0]![0] !== "read committed") return undefined

  const reach = new Reach(code, locks)
  if (!(await reach.explore(send))) return undefined

  const { effects, mayFreeze, watched } = reach
  const draft = draftGuard(
    reach,
    locks.map(([id]) => Number(id))
  )
  const draws = effects.has("draws")
  const onlyReads = !draws && !effects.has("writes")
  const needsPlan = canPrepare && onlyReads && !mayFreeze
  await send([asking(expected, draft.question), ...(needsPlan ? explaining(candidate, reach, plans, indexes) : [])])
  const [names, definitions, pages] = expected[0]!
  const sql = draft.complete(names!, definitions!)
  // If the server or a proxy refused these later, a caller's statement would fail with them.
  await send([step(sql.reporting), step(sql.ofNames)])
  const mayStayPrepared = needsPlan && readsByKey(plans[0]![0]!, indexes)
  // A write casts its values to their columns' types without saying so.
  const watchesCode = watched.functions.size > 0 || code.hasCast || (effects.has("writes") && reach.hasOwnType)
  return {
    sql,
    watchesCode,
    smallestTable: Number(pages),
    onlyReads,
    draws,
    mayStayPrepared
  }
}
