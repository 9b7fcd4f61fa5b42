import type { EventEmitter } from "node:events"
import { Effect, type Scope } from "effect"
import { readOption } from "../config/rules.js"
import { checkOptions, readChoice, readSettings } from "../config/settings.js"
import type { ConnectionPool } from "../Pool.js"
import type { ConnectError, PoolConfigError } from "../PoolError.js"
import type { Driver } from "../runtime/Driver.js"
import { expose } from "../runtime/expose.js"
import { supervise } from "../runtime/fibers.js"
import { makeHost } from "../runtime/Host.js"
import { type RunningPool, startPool } from "../runtime/startPool.js"
import { makeClassifier } from "./classify.js"
import { Connector, isCertificateError } from "./Connector.js"
import { Lease, setUpSession } from "./Lease.js"
import type { DriverOptions } from "./options.js"
import type { Session, SessionContext } from "./Session.js"
import { watchSilence } from "./silence.js"
import type { Target } from "./target.js"
import { Upkeep } from "./Upkeep.js"
import { reveal } from "./url.js"
import type { Dialect, TextRow } from "./Wire.js"

/** What a driver makes of its options. */
export interface Plan<Client extends EventEmitter, Result> {
  readonly dialect: Dialect<Client, Result>
  readonly target: Target
  readonly urlPassword: string | undefined
}

/** A database pool, with the parts that the integrations build on. */
export interface DatabasePool<Client extends EventEmitter, Result> extends RunningPool<
  Session<Client, Result>,
  Lease<Client, Result>
> {
  readonly pool: ConnectionPool<Lease<Client, Result>>
  readonly context: SessionContext<Client, Result>
}

const warnIfCrowded = (instances: number, maxSize: number, identity: TextRow): Effect.Effect<void> => {
  const room = Number(identity[1])
  if (!(instances * maxSize > room)) return Effect.void
  return Effect.logWarning(
    `${instances} instances x maxSize ${maxSize} is ${instances * maxSize} connections, but the server's ` +
      `max_connections leaves ${room}. Lower maxSize to ${Math.floor(room / instances)}, or put a pooler in between.`
  )
}

export const startDriver = <Client extends EventEmitter, Result, R>(
  options: DriverOptions<Lease<Client, Result>, R>,
  { dialect, target, urlPassword }: Plan<Client, Result>
): Effect.Effect<DatabasePool<Client, Result>, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    type OurSession = Session<Client, Result>
    const { settings, ...own } = yield* checkOptions(() => ({
      settings: readSettings(options),
      resetAlways: readChoice("reset", options.reset, ["auto", "always"]) === "always",
      queryTimeout: readOption(options, "queryTimeout", Infinity),
      silenceCheckInterval: readOption(options, "silenceCheckInterval", 5_000),
      instances: readOption(options, "instances", undefined)
    }))
    // The host runs these two in the present context, which has R.
    const { password = urlPassword, onConnect } = options as DriverOptions<Lease<Client, Result>>
    const host = yield* makeHost(settings.name)
    const classify = makeClassifier(dialect.syntax, options.harmlessFunctions ?? [])
    const context: SessionContext<Client, Result> = {
      dialect,
      host,
      queryTimeout: own.queryTimeout,
      // Where texts are not trusted to show what changes the session, they do not show what writes either.
      classify: own.resetAlways ? (sql) => ({ ...classify(sql), plain: false, writes: true }) : classify,
      cancel: (session) => connector.cancel(session),
      writes: 0
    }
    const secret = Effect.isEffect(password) ? password : Effect.succeed(password)
    const connector = new Connector(
      context,
      target,
      Effect.map(secret, (value) => value && reveal(value))
    )
    const upkeep = new Upkeep<Client, Result>()
    let uncheckedInstances = own.instances
    const isPermanent = (error: unknown): boolean =>
      error instanceof AggregateError
        ? error.errors.some(isPermanent)
        : dialect.isPermanent(error) || isCertificateError(error)

    const driver: Driver<OurSession, Lease<Client, Result>> = {
      acquire: Effect.gen(function* () {
        const session = yield* connector.open
        if (onConnect) yield* setUpSession(session, onConnect)
        upkeep.opened(session)
        if (uncheckedInstances && session.identity)
          yield* warnIfCrowded(uncheckedInstances, settings.maxSize, session.identity)
        uncheckedInstances = undefined
        return session
      }),
      ping: (session) => upkeep.ping(session),
      reset: (session) => upkeep.reset(session),
      awaitDeath: (session) => session.death.await,
      isPermanent,
      lend: (session) => {
        session.beginLoan()
        return new Lease(session)
      },
      takeBack: (session, lease, outcome) => {
        lease.revoke()
        return upkeep.assess(session, outcome)
      },
      activity: (session) => session
    }
    const running = yield* startPool(settings, driver, host)
    if (own.silenceCheckInterval < Infinity) {
      const sessions = (): Iterable<OurSession> => running.engine.connections.values()
      yield* supervise("silence watch", watchSilence(sessions, connector, own.silenceCheckInterval))
    }
    return { ...running, context, pool: expose(running) }
  })
