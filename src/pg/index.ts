export { QueryError } from "../QueryError.js"
export * as PgPool from "./PgPool.js"
export { Pool } from "./Pool.js"
export type { PoolConfig } from "./poolConfig.js"
