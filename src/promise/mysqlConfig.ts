import type mysql from "mysql2"
import type { MysqlOptions } from "../mysql/start.js"
import { limit, type OwnOptions } from "./ownPool.js"

/** mysql2's options with mysql2's meanings, and this library's. Where both name one thing, this library's wins. */
export interface PoolOptions extends Omit<mysql.PoolOptions, keyof OwnOptions>, OwnOptions {}

/** The highest `max_connections` that a server takes. */
const NO_LIMIT = 100_000
/** mysql2 looks for surplus connections this often. */
const SWEEP = 1_000

/** mysql2 takes what is not a number, such as an unset variable, to be left out. */
const given = (value: unknown): number | undefined => (Number.isNaN(Number(value)) ? undefined : Number(value))

/** mysql2's 0, or else what this library would make of it. */
const timeOf = <A>(value: A, zero: number | undefined): A | number | undefined =>
  typeof value === "string" || typeof value === "number"
    ? given(value) === 0
      ? zero
      : (given(value) ?? (Number.isNaN(value) ? undefined : value))
    : value

export const translateMysql = (config: PoolOptions): OwnOptions & MysqlOptions & { maxIdle: number | undefined } => {
  const { connectionLimit, queueLimit, waitForConnections = true, resetOnRelease: _, ...rest } = config
  const maxIdle = given(config.maxIdle)
  const maxSize = limit(given(connectionLimit))
  return {
    ...rest,
    maxIdle,
    maxSize: config.maxSize ?? (maxSize === Infinity ? NO_LIMIT : maxSize),
    maxWait: config.maxWait ?? (waitForConnections ? limit(given(queueLimit)) : 0),
    idleTimeout: timeOf(config.idleTimeout, maxIdle === undefined ? Infinity : SWEEP),
    connectTimeout: timeOf(config.connectTimeout, undefined)
  }
}
