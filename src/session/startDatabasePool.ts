import type { EventEmitter } from "node:events"
import { Effect, type Scope } from "effect"
import { readOption } from "../options/rules.js"
import { checkOptions, readChoice, readSettings } from "../options/settings.js"
import type { ConnectionPool } from "../pool/api.js"
import type { ConnectError, PoolConfigError } from "../pool/errors.js"
import type { PoolOptions } from "../pool/PoolOptions.js"
import type { ConnectionKind } from "../pool/ConnectionKind.js"
import { expose } from "../pool/expose.js"
import { supervise } from "../pool/fibers.js"
import { makeBackground, warningsOnce } from "../pool/Background.js"
import { type RunningPool, startPool } from "../pool/startPool.js"
import { makeClassifier } from "../sqltext/classify.js"
import { CANCEL_WAIT } from "./Cancellation.js"
import { Connector, isCertificateError } from "./Connector.js"
import { LentConnection } from "./LentConnection.js"
import { definedFields, type DatabaseOptions } from "./options.js"
import type { Session, SessionContext } from "./Session.js"
import { setUpSession } from "./setUp.js"
import { type Watched, watchSilence } from "./silence.js"
import type { Target } from "../options/target.js"
import { ping, reset, takeBack } from "./upkeep.js"
import { reveal } from "../options/url.js"
import { type Dialect, resetModes, type TextRow } from "./Wire.js"

/** What a driver makes of its options. */
export interface Plan<Client extends EventEmitter, Result> {
  readonly dialect: Dialect<Client, Result>
  readonly target: Target
  readonly urlPassword: string | undefined
  /** The pool's options that the URL states. */
  readonly urlOptions: PoolOptions & Pick<DatabaseOptions<unknown>, "queryTimeout">
}

/** A database pool, with the parts that the integrations build on. */
export interface DatabasePool<Client extends EventEmitter, Result> extends RunningPool<
  Session<Client, Result>,
  LentConnection<Client, Result>
> {
  readonly pool: ConnectionPool<LentConnection<Client, Result>>
  readonly context: SessionContext<Client, Result>
  readonly connector: Connector<Client, Result>
}

const warnIfCrowded = (instances: number, maxSize: number, identity: TextRow): Effect.Effect<void> => {
  const room = Number(identity[1])
  if (!(instances * maxSize > room)) return Effect.void
  return Effect.logWarning(
    `${instances} instances x maxSize ${maxSize} is ${instances * maxSize} connections, but the server's ` +
      `max_connections leaves ${room}. Lower maxSize to ${Math.floor(room / instances)}, or put a pooler in between.`
  )
}

export const startDatabasePool = <Client extends EventEmitter, Result, R>(
  given: DatabaseOptions<LentConnection<Client, Result>, R>,
  { dialect, target, urlPassword, urlOptions }: Plan<Client, Result>,
  watchesWrites = false
): Effect.Effect<DatabasePool<Client, Result>, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    type OurSession = Session<Client, Result>
    const options: typeof given = { ...urlOptions, ...definedFields(given) }
    const { settings, ...own } = yield* checkOptions(() => ({
      settings: readSettings(options),
      reset: readChoice("reset", options.reset, resetModes),
      queryTimeout: readOption(options, "queryTimeout", Infinity),
      silenceCheckInterval: readOption(options, "silenceCheckInterval", 5_000),
      instances: readOption(options, "instances", undefined)
    }))
    // The background runs these two in the present context, which has R.
    const { password = urlPassword, onConnect } = options as DatabaseOptions<LentConnection<Client, Result>>
    const background = yield* makeBackground(settings.name)
    const context: SessionContext<Client, Result> = {
      dialect,
      background,
      watchesWrites,
      now: background.now,
      reset: own.reset,
      resetTimeout: settings.resetTimeout,
      queryTimeout: own.queryTimeout,
      classify: makeClassifier(dialect.syntax, options.harmlessFunctions ?? []),
      warnOnce: warningsOnce(background),
      stop: (session, stillRunning) => connector.stop(session, "statement", stillRunning),
      seen: { writes: 0, promotions: 0, sawWritable: false }
    }
    const secret = Effect.isEffect(password) ? password : Effect.succeed(password)
    let started: RunningPool<OurSession, LentConnection<Client, Result>> | undefined
    const connector: Connector<Client, Result> = new Connector(
      context,
      target,
      Effect.map(secret, (value) => value && reveal(value)),
      (f) =>
        started?.lender.use(undefined, ({ session }) => f(session), CANCEL_WAIT) ??
        Effect.fail("the pool has not started")
    )
    yield* Effect.addFinalizer(() => connector.sides.close)
    let uncheckedInstances = own.instances
    const isPermanent = (error: unknown): boolean =>
      error instanceof AggregateError
        ? error.errors.some(isPermanent)
        : dialect.isPermanent(error) || isCertificateError(error)

    const kind: ConnectionKind<OurSession, LentConnection<Client, Result>> = {
      acquire: Effect.gen(function* () {
        const session = yield* connector.open
        if (onConnect) yield* setUpSession(session, onConnect)
        if (uncheckedInstances && session.identity)
          yield* warnIfCrowded(uncheckedInstances, settings.maxSize, session.identity)
        uncheckedInstances = undefined
        return session
      }),
      ping,
      reset,
      awaitDeath: (session) => session.death.await,
      isPermanent,
      lend: (session) => {
        session.beginLoan()
        return new LentConnection(session)
      },
      takeBack: (session, lent, outcome) => {
        lent.revoke()
        return takeBack(session, outcome)
      },
      activity: (session) => session,
      roundTrip: (session) => session.roundTrip,
      isAnswered: () => connector.isAnswered
    }
    const running = (started = yield* startPool(settings, kind, background))
    if (own.silenceCheckInterval < Infinity) {
      const { engine } = running
      const watched: Watched<OurSession> = {
        sessions: () => engine.connections.values(),
        borrows: () => engine.meters.waitTime.count,
        pingIdle: engine.transition((state, now) => state.heartbeat(now)),
        stirring: engine.stirring
      }
      yield* supervise("silence watch", watchSilence(watched, connector, own.silenceCheckInterval))
    }
    return { ...running, context, connector, pool: expose(running) }
  })
