import { Socket } from "node:net"
import { Duration, Effect, Exit, Scope } from "effect"
import type pg from "pg"
import { callback, errorOf, inScope, withSleep } from "#effect"
import { readSizes } from "../options/settings.js"
import { awaiting } from "../pool/fibers.js"
import { readOptions } from "../pool/readOptions.js"
import type { DatabaseOptions } from "../session/DatabaseOptions.js"
import type { PgExtras } from "./plan.js"
import { type PgConnection, type PgOptions, type RunningPg, startPg } from "./start.js"

type OurOptions = Omit<DatabaseOptions<PgConnection>, "password" | "onConnect" | "failFast">

/** pg's options with pg's meanings, and this library's. Where both name one thing, this library's wins. */
export interface PoolConfig extends Omit<pg.PoolConfig, keyof OurOptions | "onConnect" | "verify">, OurOptions {
  readonly onConnect?: ((client: pg.ClientBase) => unknown) | undefined
  readonly verify?: ((client: pg.ClientBase, done: (error?: Error) => void) => void) | undefined
}

export interface OwnedPool {
  readonly running: RunningPg
  /** Starts to keep `min` connections open. */
  readonly wake: Effect.Effect<void>
  readonly close: Effect.Effect<void>
}

const LONGEST_TIMER = 2 ** 31 - 1

/** A script that never calls `end` exits once its connections have idled out, as it does with `pg.Pool`. */
const sleepInBackground = (duration: Duration.Duration): Effect.Effect<void> =>
  callback((resume) => {
    const millis = Duration.toMillis(duration)
    const timer = millis > LONGEST_TIMER ? undefined : setTimeout(resume, millis, Effect.void).unref()
    return Effect.sync(() => clearTimeout(timer))
  })

/** pg spells "no limit" as 0, and takes numbers from the environment as text. */
const limit = (value: number | null | undefined, unit = 1): number | undefined =>
  value === undefined ? undefined : Number(value) === 0 ? Infinity : Number(value) * unit

const translate = (config: PoolConfig): PgOptions & PgExtras => {
  const { password, connectionString, connectionTimeoutMillis, query_timeout, onConnect: _, ...rest } = config
  return {
    ...(config.allowExitOnIdle && { stream: () => new Socket().unref() }),
    ...rest,
    Client: config.Client as typeof pg.Client | undefined,
    url: config.url ?? (connectionString || undefined),
    password: typeof password === "function" ? awaiting(async () => password()) : password || undefined,
    maxSize: config.maxSize ?? (config.max ? Number(config.max) : undefined),
    minSize: config.minSize ?? Number(config.min ?? 0),
    maxUses: limit(config.maxUses),
    idleTimeout: config.idleTimeout ?? limit(config.idleTimeoutMillis) ?? 10_000,
    maxLifetime: config.maxLifetime ?? limit(config.maxLifetimeSeconds, 1_000),
    waitTimeout: config.waitTimeout ?? limit(connectionTimeoutMillis),
    connectTimeout: config.connectTimeout ?? (Number(connectionTimeoutMillis) || undefined),
    queryTimeout: config.queryTimeout ?? limit(query_timeout)
  }
}

/** Throws `PoolConfigError`. */
export const startOwnedPool = (config: PoolConfig): OwnedPool => {
  const options = translate(config)
  const { minSize = 0 } = readOptions(options, (plain) => readSizes(plain, 10))
  const scope = Effect.runSync(Scope.make())
  const started = Effect.runSyncExit(withSleep(inScope(startPg({ ...options, minSize: 0 }), scope), sleepInBackground))
  if (Exit.isFailure(started)) throw errorOf(started.cause)
  const running = started.value
  const wake = Effect.suspend(() =>
    running.stats().minSize < minSize ? running.pool.resize({ minSize }) : Effect.void
  )
  return { running, wake: minSize > 0 ? Effect.orDie(wake) : Effect.void, close: Scope.close(scope, Exit.void) }
}
