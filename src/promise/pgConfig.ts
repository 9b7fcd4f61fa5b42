import { Redacted } from "effect"
import type pg from "pg"
import { listReplicaOptions, type Replica } from "../cluster/startReplica.js"
import { checkNames, databaseNames, takenBy } from "../options/names.js"
import { BadOption } from "../options/rules.js"
import type { Login } from "../options/target.js"
import { sizeOf } from "../options/url.js"
import { configError } from "../pool/errors.js"
import { parsePgUrl, type PgExtras } from "../postgres/connect/plan.js"
import type { PgOptions } from "../postgres/start.js"
import { sharedBudgetOf } from "./budget.js"
import { type GivenOptions, limit, type OwnOptions } from "./ownPool.js"

/** pg's options with pg's meanings, and this library's. Where both name one thing, this library's wins. */
export interface PoolConfig extends Omit<pg.PoolConfig, "maxUses" | "onConnect" | "verify">, GivenOptions {
  /** Each gets a pool of its own, to which `readOnly` routes. What one leaves out is as for the primary. */
  readonly replicas?:
    ReadonlyArray<string | Omit<PoolConfig, "replicas" | "onConnect" | "verify" | "logger">> | undefined
  readonly poolSize?: number | undefined
  readonly onConnect?: ((client: pg.ClientBase) => unknown) | undefined
  readonly verify?: ((client: pg.PoolClient, done: (error?: Error) => void) => void) | undefined
}

type Translated = OwnOptions & PgOptions & PgExtras

/** Puts pg's names into the pool's. What is not given stays `undefined`. */
const translateNames = (config: PoolConfig): Translated => {
  checkNames(config, [...databaseNames, "replicas", "logger"], takenBy.Pool)
  const {
    connectionString,
    connectionTimeoutMillis: _,
    query_timeout: __,
    password,
    onConnect,
    replicas,
    ...rest
  } = config
  const wait = limit(config, "connectionTimeoutMillis")
  return {
    ...rest,
    budget: sharedBudgetOf(config.budget),
    Client: config.Client as typeof pg.Client | undefined,
    url: config.url ?? (connectionString || undefined),
    maxSize: config.maxSize ?? sizeOf(limit(config, Number(config.max) === 0 || !config.max ? "poolSize" : "max")),
    minSize: config.minSize ?? (Number(config.min) ? sizeOf(limit(config, "min")) : undefined),
    maxUses: limit(config, "maxUses"),
    idleTimeout: config.idleTimeout ?? limit(config, "idleTimeoutMillis"),
    maxLifetime: config.maxLifetime ?? limit(config, "maxLifetimeSeconds", 1_000),
    waitTimeout: config.waitTimeout ?? wait,
    connectTimeout: config.connectTimeout ?? (wait === Infinity ? undefined : wait),
    queryTimeout: config.queryTimeout ?? limit(config, "query_timeout")
  }
}

const translateReplica = (replica: string | PoolConfig): Replica<never> =>
  typeof replica === "string" || Redacted.isRedacted(replica)
    ? (replica as string)
    : { ...translateNames(replica), password: replica.password as string | undefined }

/** `current` is the pool's `options`, in which programs replace a user or password that has been rotated. */
export const translatePg = (
  config: PoolConfig,
  current: PoolConfig
): Translated & { readonly replicas: ReadonlyArray<Replica<never>> | undefined } => {
  const own = translateNames(config)
  const { maxSize = 10, minSize = 0, idleTimeout = 10_000 } = own
  listReplicaOptions(config.replicas)
  // As in pg, what a connection string states comes first.
  const assigned = (): Record<keyof Login, string | undefined> => {
    const url = parsePgUrl(current.connectionString || undefined)
    const password = (config.url ? undefined : url?.password) || current.password
    return { user: url?.user || current.user, password: password as string | undefined }
  }
  return {
    ...own,
    assigned,
    maxSize,
    minSize: config.minSize ?? Math.min(minSize, maxSize),
    idleTimeout,
    replicas: config.replicas?.map(translateReplica)
  }
}

/** The property of a pool's `options`. Not enumerable, it stays out of logs. */
export const connectionStringOf = (text: string | undefined): PropertyDescriptor => {
  const addressIn = (text: string | undefined): string =>
    JSON.stringify({ ...parsePgUrl(text), user: undefined, password: undefined })
  return {
    get: () => text,
    set: (next: string) => {
      const problem = "can take a new user and password while the pool runs, and no other change. Make a new Pool."
      if (addressIn(next) !== addressIn(text)) throw configError(new BadOption("connectionString", problem))
      text = next
    }
  }
}
