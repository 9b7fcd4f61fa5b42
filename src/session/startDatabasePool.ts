import { Effect, type Scope } from "effect"
import { callback, interruptSoon, runningFiber, suspendWith } from "#effect"
import { applicationName } from "../diagnostics/names.js"
import type { Site } from "../diagnostics/site.js"
import { UnsupportedDriver } from "../options/installed.js"
import { readAll } from "../options/rules.js"
import { databaseRules, definedFields, type Hidden, readSettings } from "../options/settings.js"
import { describeEndpoint } from "../options/target.js"
import { makeBackground, warningsOnce } from "../pool/Background.js"
import type { ConnectionKind, LockReport } from "../pool/ConnectionKind.js"
import type { ConnectError, ConnectionPoolError, PoolConfigError } from "../pool/errors.js"
import { awaiting, refuse, sleepAwake } from "../pool/fibers.js"
import { checkOptions, type Plain } from "../pool/readOptions.js"
import { SharedBudget } from "../pool/SharedBudget.js"
import { labelFor, type RunningPool, startPool } from "../pool/startPool.js"
import { makeClassifier } from "../sqltext/classify.js"
import { CannotClean } from "./CannotClean.js"
import { Connector } from "./connect/Connector.js"
import { isCertificateError } from "./connect/explainFailure.js"
import { checkCredentials, Logins } from "./connect/Logins.js"
import type { DatabaseOptions } from "./DatabaseOptions.js"
import { CANCEL_WAIT, Canceller } from "./cancel/Canceller.js"
import { FaultList } from "./faults/Faults.js"
import { refuseBorrow, sendWithFaults } from "./faults/inject.js"
import { LentConnection } from "./LentConnection.js"
import { LockWatch } from "./locks/LockWatch.js"
import { addOwnSession } from "./locks/ownSessions.js"
import type { QueryError } from "./QueryError.js"
import { QueryStatsByText, batchingOf } from "./statements/batching.js"
import { RefusedWrites } from "./connect/RefusedWrites.js"
import { Sandboxes } from "./sandbox/Sandboxes.js"
import { outsideSandbox, testOf } from "./sandbox/tests.js"
import type { Session, SessionContext } from "./Session.js"
import { setUpSession } from "./connect/setUp.js"
import { watchSilence } from "./liveness/silence.js"
import { checkStandalone, type Remedies } from "./statements/standalone.js"
import { transact, type TransactionOptions } from "./transactions/transaction.js"
import { settleCommit } from "./transactions/lostCommit.js"
import { ping, reset, takeBack, takeBackInSandbox } from "./upkeep.js"
import type { Plan, Read, Statement, TextRow, Wire } from "./Wire.js"
import { currentSettings } from "./settings/withSettings.js"

/** A database pool, with the parts that the integrations build on. */
export interface DatabasePool<W extends Wire = Wire, P = Plan<W>> extends RunningPool<Session<W>, LentConnection<W>> {
  readonly plan: P
  /** What it was made with, and in. */
  readonly options: object
  readonly scope: Scope.Scope
  readonly replicas?: ReadonlyArray<DatabasePool<W, P>>
  readonly context: SessionContext<W>
  readonly canceller: Canceller
  readonly sandboxes: Sandboxes<W>
  readonly pool: RunningPool<Session<W>, LentConnection<W>>["pool"] & {
    readonly query: Query
    readonly transaction: Transaction<W>
  }
  /** For `use`, if this standalone statement may be batched, on the sessions that it `fits`. */
  readOf(this: void, statement: Statement, fits?: (session: Session<W>) => boolean): Read | undefined
}

export const allConnections = <W extends Wire>(running: DatabasePool<W, unknown>): Array<Session<W>> =>
  [running, ...(running.replicas ?? [])].flatMap(({ connections }) => connections())

/** What an integration may choose, and users may not. */
export interface Tuning extends Hidden {
  /** Somebody needs to know when a write is committed. */
  readonly watchesWrites?: boolean
  /** It lends real connections inside a sandbox too. */
  readonly ignoresSandboxes?: boolean
}

type Transaction<W extends Wire> = <A, E, R>(
  f: (connection: LentConnection<W>) => Effect.Effect<A, E, R>,
  options?: TransactionOptions
) => Effect.Effect<A, E | QueryError | ConnectionPoolError, R>

type Query = (text: string, values?: ReadonlyArray<unknown>) => Effect.Effect<any, QueryError | ConnectionPoolError>

const remedies: Remedies = { transaction: "pool.transaction", session: "pool.use" }
const anywhere = (): boolean => true

const warnIfCrowded = (instances: number, maxSize: number, identity: TextRow): Effect.Effect<void> => {
  const room = Number(identity[1])
  if (!(instances * maxSize > room)) return Effect.void
  return Effect.logWarning(
    `${instances} instances x maxSize ${maxSize} is ${instances * maxSize} connections, but the server's ` +
      `max_connections leaves ${room}. Lower maxSize to ${Math.floor(room / instances)}, or put a pooler in between.`
  )
}

export const startDatabasePool = <W extends Wire, P, R, Options>(
  options: Options & DatabaseOptions<LentConnection<W>, R>,
  makePlan: (plain: Plain<Options>) => P & Plan<W>,
  { watchesWrites = false, ignoresSandboxes = false, ...tuning }: Tuning = {}
): Effect.Effect<DatabasePool<W, P>, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    const { plan, settings, own, faults } = yield* checkOptions(options as Options & object, (plain) => {
      const plan = makePlan(plain)
      checkCredentials(options.credentials)
      const all = { ...plan.urlOptions, ...definedFields<object>(plain) }
      const [settings, own] = [{ ...readSettings(all), ...definedFields(tuning) }, readAll(databaseRules, all)]
      return { plan, settings, own, faults: FaultList.of(own.faults) }
    })
    const { dialect } = plan
    // The background runs this, and `credentials`, in the present context, which has R.
    const { onConnect } = options as DatabaseOptions<LentConnection<W>>
    const background = yield* currentSettings.update(outsideSandbox(makeBackground(settings.name)), () => undefined)

    const label = yield* labelFor(settings)
    const budget = SharedBudget.of(settings.budget)
    if (budget && dialect.cancelsByLogin) yield* budget.keepOneForCancels
    let running: RunningPool<Session<W>, LentConnection<W>> | undefined
    const canceller: Canceller = new Canceller(background, {
      dial: (peer, onSocket) => connector.dial(peer, onSocket),
      takePermit: (patience, isCancel) => budget?.permit(patience, isCancel) ?? Effect.succeed(true),
      hasBudget: budget !== undefined,
      borrow: (f) =>
        running?.use(undefined, ({ session }) => f(session), CANCEL_WAIT) ?? Effect.fail("the pool has not started")
    })
    yield* Effect.addFinalizer(() => canceller.close)
    const queryStatsByText = new QueryStatsByText()
    const context: SessionContext<W> = {
      dialect,
      watchesWrites,
      // `reset: "never"` is for servers and proxies that may take only what the plain driver sends.
      applicationName: () => (own.reset === "never" ? undefined : applicationName(label)),
      now: background.now,
      counts: () => running?.stats() ?? { pending: 0, total: 0, idle: 0 },
      reset: own.reset,
      resetTimeout: settings.resetTimeout,
      queryTimeout: own.queryTimeout,
      silenceCheckInterval: own.silenceCheckInterval,
      classify: makeClassifier(dialect.syntax, own.harmlessFunctions),
      isBatchable: (statement) =>
        queryStatsByText.of(context.classify((statement.serves ?? statement).text)) !== undefined,
      warnOnce: warningsOnce(background),
      cancel: canceller.cancel,
      settleCommit: (session, check) =>
        faults?.isDown(session.sandbox?.test)
          ? Promise.resolve("unknown")
          : settleCommit(session, check, canceller, background),
      sendWithFaults: faults && sendWithFaults.bind(null, faults),
      startTimer: (millis, expire) => interruptSoon.bind(null, background.fork(Effect.map(sleepAwake(millis), expire))),
      seen: { writes: 0, promotions: 0, sawWritable: false }
    }
    const logins = new Logins(options, plan, background.now)
    const connector = new Connector(context, plan.target, logins, canceller, budget === undefined)
    const open = connector.open()
    const refusals = new RefusedWrites(background, settings, {
      pingIdle: Effect.suspend(() => running?.timers.pingIdle ?? Effect.void),
      connect: Effect.timeout(
        Effect.flatMap(budget?.permit(CANCEL_WAIT) ?? Effect.succeed(true), (hasPlace) =>
          hasPlace ? open : Effect.void
        ),
        settings.connectTimeout
      )
    })
    yield* Effect.addFinalizer(() => refusals.close)
    let uncheckedInstances = own.instances
    const isPermanent = (error: unknown): boolean =>
      error instanceof AggregateError
        ? error.errors.some(isPermanent)
        : (dialect.isPermanent(error) && !logins.mayChange) ||
          error instanceof CannotClean ||
          error instanceof UnsupportedDriver ||
          isCertificateError(error)

    let lockWatch: LockWatch | undefined
    let sandboxes: Sandboxes<W> | undefined
    const kind: ConnectionKind<Session<W>, LentConnection<W>> = {
      acquire: Effect.gen(function* () {
        const session = yield* open
        if (onConnect) yield* setUpSession(session, onConnect)
        session.server.watchWrites(refusals, () => Boolean(session.running?.readOnly ?? session.running?.batchedReads))
        const { identity } = session.server.info
        if (uncheckedInstances && identity) yield* warnIfCrowded(uncheckedInstances, settings.maxSize, identity)
        uncheckedInstances = undefined
        addOwnSession({ session, report: () => running?.reportOn(session) })
        return session
      }),
      ping: (session) => awaiting(() => ping(session)),
      reset: (session) => awaiting(() => reset(session)),
      awaitDeath: (session) => callback((resume) => void session.whenDead(() => resume(Effect.void))),
      isPermanent,
      lend: (session, fiber) => (session.beginLoan(), new LentConnection(session, fiber && currentSettings.get(fiber))),
      // A dead session refuses work anyway, and gives the better reason.
      takeBack: (session, lent, outcome) => {
        if (!session.failure) lent.revoke()
        return session.sandbox ? takeBackInSandbox(session, outcome) : takeBack(session, outcome)
      },
      divert: (fiber) =>
        !sandboxes || ignoresSandboxes || sandboxes.isClaiming
          ? undefined
          : ((faults && refuseBorrow(faults, running!, plan.target, testOf(fiber))) ?? sandboxes.lend(fiber)),
      activity: (session) => session.activity,
      locks: () => lockWatch?.report() as LockReport<Session<W>> | undefined,
      roundTrip: (session) => session.server.info.roundTrip,
      rest: context.classify.forget,
      address: plan.target.endpoints.map(describeEndpoint).join(),
      isDown: faults && (() => faults.isDown(testOf(runningFiber()))),
      isAnswered: () => connector.isAnswered,
      awaitsCredentials: () => logins.pendingFetches > 0,
      // A fault strikes one caller's statement, so reads are not batched beside those.
      batching:
        dialect.batchesReads && own.shareReads && own.reset === "auto" && !faults ? batchingOf(dialect) : undefined
    }
    running = yield* startPool(settings, kind, background, label)
    sandboxes = new Sandboxes(running)
    // It runs before the pool closes, which would wait for their connections.
    yield* Effect.addFinalizer(() => sandboxes.close())
    lockWatch = new LockWatch(running, canceller, background.now)
    running.timers.add("lock watch", () => lockWatch.step())
    const interval = own.silenceCheckInterval
    if (interval < Infinity) running.timers.add("silence watch", () => watchSilence(running!, canceller, interval))

    const readOf: DatabasePool<W>["readOf"] = (statement, fits = anywhere) => {
      if (!kind.batching || typeof statement.text !== "string") return undefined
      const traits = context.classify(statement.text)
      const queryStats = queryStatsByText.note(traits)
      return queryStats && { statement, traits, queryStats, fits }
    }
    const { use, pool, sites } = running
    const runAlone = ({ site, statement }: { site: Site | undefined; statement: Statement }): ReturnType<Query> => {
      const refusal = typeof statement.text === "string" && checkStandalone(context, statement.text, site, remedies)
      if (refusal) return refuse(refusal)
      return use(site, (lent) => lent.run(statement, lent.session.wire.present), "usual", readOf(statement))
    }
    const query: Query = (text, values) =>
      suspendWith(runAlone, { site: sites.capture(sites.depth, text), statement: { text, values, last: true } })
    const transaction: Transaction<W> = (f, options) => {
      const site = sites.capture(sites.depth, f)
      return transact(context, (body) => use(site, body), f, options)
    }
    return Object.assign(running, {
      pool: Object.assign(pool, { query, transaction }),
      plan,
      options,
      scope: yield* Effect.scope,
      context,
      canceller,
      sandboxes,
      readOf
    })
  })
