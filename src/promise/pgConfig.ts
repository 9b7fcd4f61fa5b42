import { Socket } from "node:net"
import type pg from "pg"
import { parsePgUrl, type PgExtras } from "../postgres/plan.js"
import type { PgOptions } from "../postgres/start.js"
import { limit, type OwnOptions } from "./ownPool.js"

/** pg's options with pg's meanings, and this library's. Where both name one thing, this library's wins. */
export interface PoolConfig extends Omit<pg.PoolConfig, "maxUses" | "password" | "onConnect" | "verify">, OwnOptions {
  readonly password?: string | ((server: pg.ClientConfig) => string | Promise<string>) | undefined
  readonly poolSize?: number | undefined
  readonly onConnect?: ((client: pg.ClientBase) => unknown) | undefined
  readonly verify?: ((client: pg.PoolClient, done: (error?: Error) => void) => void) | undefined
}

/** `current` is the pool's `options`, in which programs replace a password that has been rotated. */
export const translatePg = (config: PoolConfig, current: PoolConfig): OwnOptions & PgOptions & PgExtras => {
  const { connectionString, connectionTimeoutMillis, query_timeout, password: _, onConnect: __, ...rest } = config
  // As in pg, the password of a connection string comes first.
  const isInUrl = (): boolean => !config.url && Boolean(parsePgUrl(connectionString || undefined)?.password)
  return {
    ...rest,
    ...(config.allowExitOnIdle && {
      stream: (...args) => ((config.stream?.(...args) ?? new Socket()) as Socket).unref()
    }),
    Client: config.Client as typeof pg.Client | undefined,
    url: config.url ?? (connectionString || undefined),
    latestPassword: () => (isInUrl() ? undefined : (current.password as pg.ClientConfig["password"])),
    maxSize: config.maxSize ?? Number(config.max || config.poolSize || 10),
    minSize: config.minSize ?? Math.min(Number(config.min ?? 0), config.maxSize ?? Number(current.max)),
    maxUses: limit(config.maxUses),
    idleTimeout: config.idleTimeout ?? limit(config.idleTimeoutMillis) ?? 10_000,
    maxLifetime: config.maxLifetime ?? limit(config.maxLifetimeSeconds, 1_000),
    waitTimeout: config.waitTimeout ?? limit(connectionTimeoutMillis),
    connectTimeout: config.connectTimeout ?? (Number(connectionTimeoutMillis) || undefined),
    queryTimeout: config.queryTimeout ?? limit(query_timeout)
  }
}
