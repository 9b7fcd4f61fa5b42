// A pool that no Effect program owns: it has a scope, a clock and a log of its own.
import { clearTimeout, setTimeout } from "node:timers"
import { Duration, Effect, Exit, Scope } from "effect"
import { callback, errorOf, inScope, withLog, withSleep } from "#effect"
import { openTelemetrySeries } from "../diagnostics/openTelemetry.js"
import { property } from "../diagnostics/words.js"
import { BadOption } from "../options/rules.js"
import { readSizes } from "../options/settings.js"
import { isWorker } from "../options/workers.js"
import { readOptions } from "../pool/readOptions.js"
import type { DatabaseOptions } from "../session/DatabaseOptions.js"
import type { Session } from "../session/Session.js"
import { allConnections, type DatabasePool, type Tuning } from "../session/startDatabasePool.js"
import type { Wire } from "../session/Wire.js"
import type { Budget } from "./budget.js"
import type { Backing } from "./Lending.js"
import { forwardTo, perRequest } from "./perRequest.js"

/** `console` is one, and so is a pino logger. */
export interface Logger {
  warn(message: string): unknown
  info(message: string): unknown
  debug(message: string): unknown
}

/** This library's options, as the Promise pools take them. */
export interface OwnOptions extends Omit<DatabaseOptions<never>, "password" | "onConnect" | "failFast"> {
  /** Default: warnings and notes go to stderr. */
  readonly logger?: Logger | undefined
}

/** The same, as users give them. */
export interface GivenOptions extends Omit<OwnOptions, "budget"> {
  /** A limit that it shares with other pools. */
  readonly budget?: Budget | OwnOptions["budget"]
}

const toStderr = (message: string): unknown => process.stderr.write(`[effect-connection-pool] ${message}\n`)
const usualLogger: Logger = { warn: toStderr, info: toStderr, debug: () => {} }
const LONGEST_TIMER = 2 ** 31 - 1

/** Its timers do not hold the process open, so a script that never calls `end` exits once its connections have closed. */
const sleepInBackground = (duration: Duration.Duration): Effect.Effect<void> =>
  callback((resume) => {
    const millis = Duration.toMillis(duration)
    const timer = millis > LONGEST_TIMER ? undefined : setTimeout(resume, millis, Effect.void).unref()
    return Effect.sync(() => clearTimeout(timer))
  })

const readLogger = (logger: unknown = usualLogger): Logger => {
  const missing = ["warn", "info", "debug"].find((level) => typeof property(logger, level) !== "function")
  if (missing) throw new BadOption("logger", `has no method ${missing}. Set it to console, or to a pino logger.`)
  return logger as Logger
}

/**
 * Reads one of a driver's numbers, which spell "no limit" as 0 and may be text from the environment. The `NaN` or empty
 * text of a variable that is not set counts as left out.
 */
export const limit = <Config extends object>(
  config: Config,
  option: keyof Config & string,
  unit = 1
): number | undefined => {
  const value: unknown = config[option]
  if (value === undefined || value === "" || Number.isNaN(value)) return undefined
  if (!(Number(value) >= 0))
    throw new BadOption(option, `is ${JSON.stringify(value)}. Set it to a number of 0 or more.`)
  return Number(value) * unit || Infinity
}

/** `end` does not wait for a borrower that has run no statement for this long. */
const AT_WORK = 1_000

/** Unless `closeTimeout` says otherwise, work that is under way is finished, as the drivers' own pools let it be. */
const finishWork = <W extends Wire>(running: DatabasePool<W, unknown>): Effect.Effect<void> =>
  Effect.gen(function* () {
    const isAtWork = ({ lent, busy, wire, silentMillis }: Session): boolean =>
      lent && ((busy && !wire.paused) || silentMillis < AT_WORK)
    while (allConnections(running).some(isAtWork)) yield* sleepInBackground(Duration.millis(5))
  })

type OwnPool<Running extends DatabasePool<any, unknown>> = Omit<Backing<Wire>, "running"> & {
  readonly running: Running
}

/** Connects on first use, and keeps `minSize` from then on. Throws `PoolConfigError`. */
export const startOwnPool = <Running extends DatabasePool<any, unknown>, Options extends OwnOptions>(
  translate: () => Options,
  start: (options: Omit<Options, "logger">, tuning: Tuning) => Effect.Effect<Running, unknown, Scope.Scope>
): OwnPool<Running> => {
  const { logger: given, ...options } = readOptions({}, translate)
  const [logger, { minSize }] = readOptions(options, (plain) => [readLogger(given), readSizes(plain, 10)] as const)
  const log = (level: keyof Logger, message: string): void => {
    try {
      logger[level](message)
    } catch {
      toStderr(message)
    }
  }
  const open = (sizes?: { maxSize: number }): OwnPool<Running> => {
    const scope = Effect.runSync(Scope.make())
    const starting = start(
      { ...options, ...sizes, minSize: 0 },
      { provesOnDemand: true, laterMinSize: minSize, moreSeries: openTelemetrySeries }
    )
    const started = Effect.runSyncExit(withLog(withSleep(inScope(starting, scope), sleepInBackground), log))
    if (Exit.isFailure(started)) throw errorOf(started.cause)
    const running = started.value
    let owesMinimum = Boolean(minSize)
    const reached = (): void => {
      if (owesMinimum) running.background.fork(Effect.ignore(running.pool.resize({ minSize })))
      owesMinimum = false
    }
    const close = Effect.andThen(
      options.closeTimeout === undefined ? finishWork(running) : Exit.void,
      Scope.close(scope, Exit.void)
    )
    return { running, reached, close: withLog(close, log) }
  }
  if (!isWorker) return open()
  const current = perRequest<OwnPool<Running>>((latest) => open(latest && { maxSize: latest.running.stats().maxSize }))
  return forwardTo(current, ["running", "pool", "cluster"])
}
