import { Socket } from "node:net"
import type pg from "pg"
import { BadOption } from "../options/rules.js"
import { sizeOf } from "../options/url.js"
import { isWorker } from "../options/workers.js"
import { configError } from "../pool/errors.js"
import { parsePgUrl, type PgExtras } from "../postgres/connect/plan.js"
import type { PgOptions } from "../postgres/start.js"
import { limit, type OwnOptions } from "./ownPool.js"

/** pg's options with pg's meanings, and this library's. Where both name one thing, this library's wins. */
export interface PoolConfig extends Omit<pg.PoolConfig, "maxUses" | "onConnect" | "verify">, OwnOptions {
  readonly poolSize?: number | undefined
  readonly onConnect?: ((client: pg.ClientBase) => unknown) | undefined
  readonly verify?: ((client: pg.PoolClient, done: (error?: Error) => void) => void) | undefined
}

/** `current` is the pool's `options`, in which programs replace a password that has been rotated. */
export const translatePg = (config: PoolConfig, current: PoolConfig): OwnOptions & PgOptions & PgExtras => {
  const { connectionString, connectionTimeoutMillis: _, query_timeout: __, password, onConnect, ...rest } = config
  const wait = limit(config, "connectionTimeoutMillis")
  const maxSize =
    config.maxSize ?? sizeOf(limit(config, Number(config.max) === 0 || !config.max ? "poolSize" : "max")) ?? 10
  // As in pg, the password of a connection string comes first.
  const inUrl = (): string | undefined =>
    config.url ? undefined : parsePgUrl(current.connectionString || undefined)?.password
  return {
    ...rest,
    // A Worker has no process to let go, and pg has a socket of its own there.
    ...(config.allowExitOnIdle &&
      !isWorker && {
        stream: (...args) => ((config.stream?.(...args) ?? new Socket()) as Socket).unref()
      }),
    Client: config.Client as typeof pg.Client | undefined,
    url: config.url ?? (connectionString || undefined),
    latestPassword: () => inUrl() || current.password,
    maxSize,
    minSize: config.minSize ?? (Number(config.min) ? Math.min(sizeOf(limit(config, "min"))!, maxSize) : 0),
    maxUses: limit(config, "maxUses"),
    idleTimeout: config.idleTimeout ?? limit(config, "idleTimeoutMillis") ?? 10_000,
    maxLifetime: config.maxLifetime ?? limit(config, "maxLifetimeSeconds", 1_000),
    waitTimeout: config.waitTimeout ?? wait,
    connectTimeout: config.connectTimeout ?? (wait === Infinity ? undefined : wait),
    queryTimeout: config.queryTimeout ?? limit(config, "query_timeout")
  }
}

/** The property of a pool's `options`. Not enumerable, it stays out of logs. */
export const connectionStringOf = (text: string | undefined): PropertyDescriptor => {
  const addressIn = (text: string | undefined): string => JSON.stringify({ ...parsePgUrl(text), password: undefined })
  return {
    get: () => text,
    set: (next: string) => {
      const problem = "can take a new password while the pool runs, and no other change. Make a new Pool."
      if (addressIn(next) !== addressIn(text)) throw configError(new BadOption("connectionString", problem))
      text = next
    }
  }
}
