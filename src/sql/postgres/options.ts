import type { PgClientConfig } from "@effect/sql-pg/PgClient"
import type { PgOptions, PgPlan } from "../../postgres/options.js"
import { readTtl, redacted, type StockOptions, stockSizes } from "../stockOptions.js"
import type { Replica } from "./replicas.js"

/** The options of `PgClient.layer`, and those of `PgPool`. Where both name one thing, the pool's wins. */
export interface PgSqlOptions<R = never>
  extends
    PgOptions<R>,
    StockOptions,
    Pick<PgClientConfig, "path" | "minConnections" | "applicationName" | "transformJson"> {
  /** Each gets a pool of its own. `readOnly` routes to them. */
  readonly replicas?: ReadonlyArray<Replica<R>> | undefined
}

export const toPoolOptions = <R>({ replicas: _, ...options }: PgSqlOptions<R>): PgOptions<R> => ({
  ...options,
  ...stockSizes(options, options.idleTimeout ?? "10 seconds"),
  user: options.user ?? options.username,
  application_name: options.application_name ?? options.applicationName,
  fallback_application_name: options.fallback_application_name ?? "@effect/sql-pg",
  maxLifetime: options.maxLifetime ?? readTtl(options)
})

export const toClientConfig = <R>({ replicas: _, ...options }: PgSqlOptions<R>, plan: PgPlan): PgClientConfig =>
  ({
    ...options,
    ...plan.target.endpoints[0],
    url: redacted(options.url),
    password: redacted(options.password ?? plan.urlPassword),
    username: plan.config.user,
    database: plan.config.database,
    ssl: Boolean(plan.config.ssl)
  }) as PgClientConfig
