// One proof, from top to bottom. It never runs the statement. It goes in rounds, each a read-only transaction of one round
// trip, so that it never keeps a connection from a caller for longer. Any connection can run the next round.
import { closeStatement, parameterTypesOf, withName } from "../protocol/messages.js"
import { type Step, step } from "../protocol/Request.js"
import { asking, type Rows } from "./catalog.js"
import { draftGuard, type GuardDraft, type GuardSql } from "./guardSql.js"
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

/** Yields the steps of each round, and goes on once they have succeeded. Gives nothing if the statement may change the session. */
export type Proving = Generator<ReadonlyArray<Step>, Finding | undefined, void>

const MOST_ROUNDS = 14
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

const idsOf = (locks: Rows): Array<number> => locks.map(([id]) => Number(id))

const onlyReads = ({ effects }: Reach): boolean => !effects.has("draws") && !effects.has("writes")

/** To parse a statement, the server locks every table and view in it, also those behind its views and policies. */
const parsing = ({ parse, scope }: Candidate, settings: Rows, locks: Rows): Array<Step> => [
  BEGIN,
  asking(settings, SET_UP),
  ...(scope ? [scope.apply] : []),
  after([parse], asking(locks, LOCKS))
]

export function* prove(candidate: Candidate, canPrepare: boolean): Proving {
  const reach = new Reach(candidate.code)
  const needsPlan = (): boolean => canPrepare && onlyReads(reach) && !reach.mayFreeze
  // Set once a round has shown nothing new. The next one asks for the guard's values too, and ends the search if it agrees.
  let draft: GuardDraft | undefined
  for (let round = 0; round < MOST_ROUNDS; round++) {
    const [settings, locks, expected, plans, indexes]: [Rows, Rows, Rows, Rows, Rows] = [[], [], [], [], []]
    const [sizeBefore, asked] = [reach.size, draft]
    const catalog = round > 0 ? reach.question() : undefined
    yield [
      ...parsing(candidate, settings, locks),
      ...(catalog?.steps ?? []),
      ...(asked ? [asking(expected, asked.question)] : []),
      ...(asked && needsPlan() ? explaining(candidate, reach, plans, indexes) : [])
    ]
    if (settings[0]![0] !== "read committed") return undefined
    reach.addLocks(locks)
    if (catalog?.addAnswers() === false) return undefined
    draft = catalog && reach.size === sizeBefore ? draftGuard(reach, idsOf(locks)) : undefined
    if (!draft || draft.question !== asked?.question) continue

    const [names, definitions, pages] = expected[0]!
    const sql = draft.complete(names!, definitions!)
    // If the server or a proxy refused these later, a caller's statement would fail with them.
    yield [...parsing(candidate, [], []), step(sql.reporting), step(sql.ofNames)]
    const { effects, watched, hasOwnType } = reach
    return {
      sql,
      // A write casts its values to their columns' types without saying so.
      watchesCode: watched.functions.size > 0 || candidate.code.hasCast || (effects.has("writes") && hasOwnType),
      smallestTable: Number(pages),
      onlyReads: onlyReads(reach),
      draws: effects.has("draws"),
      mayStayPrepared: needsPlan() && readsByKey(plans[0]![0]!, indexes)
    }
  }
  return undefined
}
