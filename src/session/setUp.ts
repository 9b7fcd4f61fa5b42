import type { EventEmitter } from "node:events"
import { Effect } from "effect"
import type { Classify } from "../sqltext/classify.js"
import { split } from "../sqltext/split.js"
import { type Syntax, words } from "../sqltext/tokens.js"
import { LentConnection } from "./LentConnection.js"
import type { Session } from "./Session.js"
import type { Statement } from "./Wire.js"

/** A session can be set up twice: by `onConnect`, and by the hooks of a `Pool` that shares it. */
const records = new WeakMap<object, Array<Statement>>()

/** Lends the session for its set-up, and makes the state that this leaves the one in which it is always lent. */
export const setUpSession = <Client extends EventEmitter, Result, E, R>(
  session: Session<Client, Result>,
  setUp: (lent: LentConnection<Client, Result>) => Effect.Effect<unknown, E, R>
): Effect.Effect<void, unknown, R> =>
  Effect.gen(function* () {
    const { wire } = session
    const record = records.get(session) ?? []
    const recordedBefore = record.length
    records.set(session, record)
    session.recordInto(record)
    const lent = new LentConnection(session)
    yield* Effect.suspend(() => Effect.zipRight(setUp(lent), session.idle)).pipe(
      Effect.ensuring(Effect.sync(() => (session.recordInto(undefined), lent.revoke())))
    )
    if (session.inTransaction())
      return yield* Effect.fail(new Error("the set-up of a new connection left a transaction open"))
    if (record.length === recordedBefore) return
    yield* wire.adopt(session.runOwn, wire.link, record)
    session.standing.accept(yield* wire.readState(session.ask))
  })

/** How one family of servers tries its set-up again on a cleaned session. */
export interface Rehearsal {
  readonly syntax: Syntax
  readonly classify: Classify
  readonly clean: Effect.Effect<unknown, unknown>
  /** For a query or call that changes the session in a way that cannot be restored by value. */
  readonly mayBeNeeded: (text: string) => boolean
  /** Fails if the statement does, as it must when it writes though `readOnly` is set. */
  readonly attempt: (statement: Statement, readOnly: boolean) => Effect.Effect<unknown, unknown>
  /** Whether the session has the temporary tables and the like that the set-up left. */
  readonly isRestored: Effect.Effect<boolean, unknown>
}

const shapesSession = words("set reset prepare declare handler")
const calls = words("select with do call")
const makesTemporary = /^\s*(create|select)\b[^(]*\b(temp|temporary|pg_temp)\b/i
const changesData = words("insert update delete merge replace")
const changesSchema = words("create alter")

/**
 * The statements of a set-up that must run again after each cleaning. Those that write are left out, and it is the
 * server that says which do. Only a call that is needed for a temporary table is repeated regardless.
 */
export const chooseRepeats = (
  setUp: ReadonlyArray<Statement>,
  { syntax, classify, clean, mayBeNeeded, attempt, isRestored }: Rehearsal
): Effect.Effect<Array<Statement>, unknown> =>
  Effect.gen(function* () {
    const statements = setUp.flatMap(
      ({ text, values }) => split(text, syntax)?.map((part): Statement => ({ text: part.text, values })) ?? []
    )
    const hasTemporary = statements.some(({ text }) => makesTemporary.test(text))
    const isRepeated = (statement: Statement, strictly: boolean): Effect.Effect<boolean> => {
      const { verb, plain, callsRoutine } = classify(statement.text)
      const succeeds = (readOnly: boolean): Effect.Effect<boolean> => Effect.isSuccess(attempt(statement, readOnly))
      if (makesTemporary.test(statement.text)) return succeeds(false)
      // A read-only transaction may still fill a temporary table.
      if (changesData.has(verb)) return hasTemporary || !strictly ? succeeds(true) : Effect.succeed(false)
      if (shapesSession.has(verb) && !plain) return succeeds(strictly)
      if (calls.has(verb) && (mayBeNeeded(statement.text) || (!strictly && callsRoutine))) return succeeds(strictly)
      return changesSchema.has(verb) && !strictly ? succeeds(false) : Effect.succeed(false)
    }
    const rehearse = (strictly: boolean): Effect.Effect<Array<Statement>, unknown> =>
      Effect.map(
        Effect.zipRight(
          clean,
          Effect.forEach(statements, (statement) => isRepeated(statement, strictly))
        ),
        (verdicts) => statements.filter((_, index) => verdicts[index])
      )
    const repeats = yield* rehearse(true)
    return (yield* isRestored) ? repeats : yield* rehearse(false)
  })
