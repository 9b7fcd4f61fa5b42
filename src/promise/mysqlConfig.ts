import type mysql from "mysql2"
import type { MysqlOptions } from "../mysql/start.js"
import { checkNames, databaseNames, takenBy } from "../options/names.js"
import { sizeOf } from "../options/url.js"
import { sharedBudgetOf } from "./budget.js"
import { type GivenOptions, limit, type OwnOptions } from "./ownPool.js"

/** mysql2's options with mysql2's meanings, and this library's. Where both name one thing, this library's wins. */
export interface PoolOptions extends Omit<mysql.PoolOptions, keyof OwnOptions | "password">, GivenOptions {
  /** A function is called for each connect. */
  readonly password?: string | (() => string | Promise<string>) | undefined
}

/** With `maxIdle` set, mysql2 looks for idle connections to close this often. An `idleTimeout` of 0 means that long. */
const IDLE_CHECK_MILLIS = 1_000

export const translateMysql = (config: PoolOptions): OwnOptions & MysqlOptions & { maxIdle: number | undefined } => {
  checkNames(config, [...databaseNames, "logger"], takenBy.createPool)
  const { connectionLimit: _, queueLimit: __, resetOnRelease: ___, waitForConnections = true, ...rest } = config
  const maxIdle = Number(config.maxIdle) === 0 ? 0 : limit(config, "maxIdle")
  // These two are the pool's own options too, and so also take a duration such as "5 seconds".
  const time = (option: "idleTimeout" | "connectTimeout", zero: number | undefined): OwnOptions[typeof option] => {
    const value = config[option]
    if (value && typeof value !== "number" && Number.isNaN(Number(value))) return value
    return limit(config, option) === Infinity && !Number(value) ? zero : limit(config, option)
  }
  return {
    ...rest,
    budget: sharedBudgetOf(config.budget),
    ...({ uri: config.uri || undefined } as object),
    password: (config.password || undefined) as string | undefined,
    maxIdle,
    maxSize: config.maxSize ?? sizeOf(limit(config, "connectionLimit")),
    maxWait: config.maxWait ?? (waitForConnections ? limit(config, "queueLimit") : 0),
    idleTimeout: time("idleTimeout", maxIdle === undefined ? Infinity : IDLE_CHECK_MILLIS),
    connectTimeout: time("connectTimeout", undefined)
  }
}
